"""Sentences for people. Nothing here decides who is at fault."""
