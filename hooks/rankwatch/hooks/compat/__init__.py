"""Private torch names, with the versions that they hold for, and the means of patching."""
