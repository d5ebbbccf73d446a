"""Reads the dumps and logs that a job left behind, for `analyze`."""
