"""Chooses the same operations on every rank. Standard library only."""

from __future__ import annotations

_MASK = 2**64 - 1


def is_sampled(sequence: int, period: int) -> bool:
    """One in `period` on average. Every Nth would be the same place in every training step."""
    mixed = sequence * 0x9E3779B97F4A7C15 & _MASK
    mixed = (mixed ^ mixed >> 31) * 0xBF58476D1CE4E5B9 & _MASK
    return (mixed >> 32) % period == 0
