"""Version 1 of the gRPC API. The Python files beside this one are generated."""
