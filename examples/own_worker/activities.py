"""The program's own activities. Longwatch knows nothing of them."""

from decimal import Decimal

from pydantic import BaseModel
from temporalio import activity


class Order(BaseModel):
    customer: str
    prices: list[Decimal]


class Invoice(BaseModel):
    customer: str
    total: Decimal


@activity.defn
async def write_invoice(order: Order) -> Invoice:
    return Invoice(customer=order.customer, total=sum(order.prices, Decimal()))
