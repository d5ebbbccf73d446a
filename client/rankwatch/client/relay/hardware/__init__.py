"""What the GPUs and the NICs say of themselves. All of it is read on threads that nothing waits for long."""
