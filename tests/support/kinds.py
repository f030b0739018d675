"""Kinds that only tests need."""

from longwatch.kube import Kind

DAEMON_SET = Kind("apps/v1", "DaemonSet", "daemonsets")
