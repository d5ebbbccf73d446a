"""The trainer's process: its stacks, exceptions, signals, children and standard error."""
