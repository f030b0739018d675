"""Finds the cluster and authenticates to it: kubeconfigs, TLS and credentials."""
