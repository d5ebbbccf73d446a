"""The launcher behind `rankwatch run`."""
