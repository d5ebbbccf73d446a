"""What crosses a process boundary: the ring layout, the gRPC API and the documents made from it."""
