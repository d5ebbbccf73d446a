"""What crosses between hosts: ranks' details and a sample of durations."""
