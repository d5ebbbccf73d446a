"""The Python and the native tap, which see each call, and what they record it with."""
