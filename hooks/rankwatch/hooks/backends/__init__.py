"""Groups, and how operations end on Gloo and NCCL."""
