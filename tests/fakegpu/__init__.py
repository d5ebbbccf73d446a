"""One library in place of CUDA and NCCL, under which torch's own NCCL backends run with no GPU."""
