"""The built-in controllers, for `LongwatchPlugin`. Each has a page under docs/controllers."""

from longwatch.controllers.cloudmap import cloudmap
from longwatch.controllers.clusterprofile import clusterprofile
from longwatch.controllers.cordon import cordon
from longwatch.controllers.intent import intent
from longwatch.controllers.rollout import rollout
from longwatch.controllers.skyhook import skyhook
from longwatch.controllers.surge import surge

__all__ = ["cloudmap", "clusterprofile", "cordon", "intent", "rollout", "skyhook", "surge"]
