"""What is kept of jobs: incidents, their store, reports, the ranking of hosts, and notices."""
