"""The engine's patch ids. Only the two `old_runs.py` ask about them."""

from temporalio import workflow

# How passes have run since 0.2.0.
PASSES = "longwatch-passes-2"
# How keys and operations have kept records in the cluster since 0.3.0.
RECORDS = "longwatch-records"
# How a cancelled long step has been stopped since 0.3.0.
STOP_LONG_STEP = "longwatch-stop-long-step"


class Patch:
    """`is_on` is false while a run replays what a release from before the patch wrote."""

    def __init__(self, id: str) -> None:
        self._id, self.is_on = id, False

    def check(self, position: str = "") -> bool:
        """Turn it on if the run is past that history. The first success adds a marker to the history.

        Once `patched` has said no to an id, it does so until the run ends, which can take months. So a run
        that an older release began, and only such a run, adds its position to the id.
        """
        here = f"{self._id}-{position or workflow.info().get_current_history_length()}"
        self.is_on = self.is_on or workflow.patched(self._id) or workflow.patched(here)
        return self.is_on
