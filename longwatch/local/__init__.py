"""The local stack: real Kubernetes and Temporal servers on loopback, for the demo, tests and benchmarks."""
