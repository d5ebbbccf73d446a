"""One host's side of a job that has a lead."""
