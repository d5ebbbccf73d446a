"""Jobs with something that other users must not read."""

import kit


def raises_with_a_signed_url(rank):
    kit.warm_up()
    if rank == 1:
        raise OSError("403 for https://bucket.example/shard?Signature=s3cret")  # a line of private source
    kit.all_reduce()
