"""The commands. `main` has their flags."""
