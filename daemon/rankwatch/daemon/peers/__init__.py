"""Judges a job across hosts: each sidecar reports to the job's lead, which runs the same checks."""
