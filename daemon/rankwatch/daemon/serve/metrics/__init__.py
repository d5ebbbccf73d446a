"""The Prometheus metrics, read from the snapshots at scrape time. docs/metrics.md lists them."""
