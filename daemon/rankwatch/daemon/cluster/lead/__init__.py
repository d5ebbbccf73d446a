"""The lead's side of a job."""
