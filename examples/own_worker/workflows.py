"""The program's own workflows. Longwatch knows nothing of them."""

from datetime import timedelta

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    from activities import Invoice, Order, write_invoice


@workflow.defn
class Checkout:
    @workflow.run
    async def run(self, order: Order) -> Invoice:
        return await workflow.execute_activity(
            write_invoice, order, start_to_close_timeout=timedelta(seconds=10)
        )
