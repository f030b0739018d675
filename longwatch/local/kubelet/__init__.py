"""A simulated kubelet for the nodes that carry its label.

It runs no containers, and keeps its state in the cluster, so it can be restarted at any time. Other nodes and
their pods are left to whoever made them.
"""

from longwatch.local.kubelet.control import Nodes, node
from longwatch.local.kubelet.rules import PodRule

__all__ = ["Nodes", "PodRule", "node"]
