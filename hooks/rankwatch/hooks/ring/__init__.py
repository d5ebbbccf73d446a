"""Writes the ring, and starts the relay that reads it."""
