"""What must outlive Temporal's data, kept as Leases in the cluster."""
