"""Runs the checks on a snapshot, and hands their findings to incidents."""
