"""Two ways for a worker to end at its recorder: a quick simulation of a crash, and a real one."""

from contextlib import asynccontextmanager, closing

from temporalio.exceptions import ApplicationError
from temporalio.worker import ActivityInboundInterceptor, Interceptor, Worker

from longwatch.worker import WORKER_OPTIONS, LongwatchPlugin
from tests.support.processes import Processes


@asynccontextmanager
async def cut_off(scenario):
    """The write lands, its answer is lost, the step's later writes go nowhere, and its result is lost too.

    That is what the workflow sees of a worker that died in an activity, without the 10 s that Temporal takes
    to notice. The next step stands for the next worker.
    """
    wire = scenario.wire

    class Step(ActivityInboundInterceptor):
        async def execute_activity(self, input):
            if wire.tripped:
                wire.admit_next_worker()
            try:
                return await super().execute_activity(input)
            finally:
                if wire.tripped:
                    raise ApplicationError("the worker died")

    class Mortal(Interceptor):
        def intercept_activity(self, next):
            return Step(next)

    controller, client = scenario.controller.configured(**scenario.settings), scenario.harness.client
    plugin = LongwatchPlugin(
        [controller], watcher=False, kubeconfig=scenario.api.kubeconfig, namespaces=[scenario.name]
    )
    options = WORKER_OPTIONS | {"plugins": [plugin], "interceptors": [Mortal()]}
    async with Worker(client, task_queue=scenario.harness.instance, **options):
        yield


@asynccontextmanager
async def killed(scenario):
    """A `longwatch worker` process gets SIGKILL before the answer, and another is started."""
    directory = scenario.bench.directory / scenario.name
    directory.mkdir()
    flags = scenario.settings | {
        "controllers": scenario.controller.name,
        "namespaces": scenario.name,
        "kubeconfig": scenario.api.kubeconfig,
    }
    arguments = ["worker", *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]

    async def replace_worker():
        await processes.started[-1].kill()
        scenario.wire.admit_next_worker()
        processes.spawn(*arguments, env=scenario.bench.env)

    with closing(Processes(scenario.bench.stack, scenario.harness.instance, directory)) as processes:
        scenario.wire.kill = replace_worker
        processes.spawn(*arguments, env=scenario.bench.env)
        yield
