"""The sidecar: ingest, state, checks, incidents, metrics and HTTP. It never imports torch."""
