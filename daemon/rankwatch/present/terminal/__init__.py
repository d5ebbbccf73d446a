"""Draws the views for a terminal or a log."""
