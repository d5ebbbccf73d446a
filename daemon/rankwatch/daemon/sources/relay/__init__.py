"""Turns a relay's messages into one rank of a snapshot. Nothing that a relay sends is trusted."""
