"""Reads Flight Recorder dumps into a snapshot, so that the same checks lead them."""
