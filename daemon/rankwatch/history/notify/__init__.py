"""Tells people and programs of incidents: `--webhook` and `--on-incident`."""
