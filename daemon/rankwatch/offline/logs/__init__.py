"""Fills a snapshot from what torch, its launcher and the scheduler printed."""
