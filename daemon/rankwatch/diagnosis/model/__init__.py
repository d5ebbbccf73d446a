"""The snapshot of a job, the rule of agreement, and the pass that applies it."""
