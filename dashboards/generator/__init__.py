"""Writes the Grafana dashboards and the Prometheus rules. Run it with `scripts/dashboards`."""
