"""Makes workers notice `suspend --all` sooner."""

from longwatch.client import gate, suspensions


def shorten_lease(monkeypatch):
    """The lease is also the timeout of the gate's requests, which keeps its length."""
    timeout = gate._timeout()
    monkeypatch.setattr(gate, "_timeout", lambda: timeout)
    monkeypatch.setattr(suspensions, "LEASE", 0.5)
