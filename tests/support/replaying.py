"""Replaying the histories of runs that may still be open."""

from temporalio.worker import Replayer

from longwatch import LongwatchPlugin
from longwatch.client.replay import replay_all


async def replay_errors(histories, controllers, **options):
    """What each history that does not replay fails with.

    A run that has just continued as new may hold only its start, on which the bare Replayer waits for ever.
    """

    async def one_by_one():
        for history in histories:
            yield history

    replayer = Replayer(workflows=[], plugins=[LongwatchPlugin(controllers, **options)])
    results = await replay_all(replayer, one_by_one())
    assert len(results) == len(histories) > 0
    return [one.error for one in results if one.result != "ok"]
