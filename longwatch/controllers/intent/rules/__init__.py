"""The intent controller's decisions, as pure functions."""

from longwatch.controllers.intent.rules.records import INTENT

__all__ = ["INTENT"]
