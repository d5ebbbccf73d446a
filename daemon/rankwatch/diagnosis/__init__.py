"""From a snapshot of a job to findings. Pure: no I/O, clock, protobuf or sentence."""
