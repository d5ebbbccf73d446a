"""The native tap: C++ that records the calls it has seen before, and leaves all else to the Python tap."""
