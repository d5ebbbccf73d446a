"""The relay: one small process beside each rank, which reads its ring and reports to the sidecar."""
