"""What to do about each sign of a cause. `{who}` is the ranks, and `{call}` the call that they failed."""

from __future__ import annotations

from rankwatch.diagnosis.checks.signs import Sign

_FIND_THE_KERNEL = "run with CUDA_LAUNCH_BLOCKING=1 to see the line that launched the kernel"

REMEDIES = {
    Sign.FAULTY_GPU: "Check the GPU of {who}: dmesg for Xid errors, and dcgmi diag.",
    Sign.CONTAINED_ERROR: "Look for a rank that failed or left just before {who}, on a GPU that NVLink joins"
    " to it, and in dmesg for Xids other than 94. This error alone is no reason to drain a host.",
    Sign.GPU_ERROR: f"A kernel's bug does this more often than a faulty GPU: {_FIND_THE_KERNEL}."
    " If it comes back only on the GPU of {who}, check dmesg for Xid errors.",
    Sign.DEVICE_ASSERT: f"Read the failed assertion in the log of {{who}}, and {_FIND_THE_KERNEL}.",
    Sign.DEVICE_ORDINAL: "Compare the GPU that {who} asks for with those that CUDA_VISIBLE_DEVICES gives it.",
    Sign.REFUSED_CUDA_CALL: "Fix the call that CUDA refused. Its traceback is in the log of {who}.",
    Sign.NCCL_OUT_OF_MEMORY: "Leave more GPU memory free. NCCL allocates outside torch's cache.",
    Sign.INVALID_USE: "Check that all members pass the same arguments, and that each has its own GPU.",
    Sign.NETWORK: "Check the links and switches between the hosts of this group.",
    Sign.SYSTEM: "Check /dev/shm, file limits and the network interface. NCCL_DEBUG=WARN says more.",
    Sign.COMMUNICATION: "Read NCCL's own message in the log of these ranks.",
    Sign.TIMEOUT: "No rank was seen missing. Check the network, and whether the timeout is too short.",
    Sign.TIMEOUT_IN_A_SUSPENSION: "A group's timeout runs on while the job is suspended. Give"
    " init_process_group one that is longer than any suspension, or have the scheduler requeue the job"
    " instead.",
    Sign.PEER_LOST: "No watched rank left first. Check the other hosts of the job, and the network.",
    Sign.STORE: "Check that the host of the store, usually that of rank 0, is up and reachable.",
    Sign.FAILED_MEETING: "Check that all ranks use the same address and network interface. After"
    " destroy_process_group, give the next init_process_group a new port or file, since the old store may"
    " still hold the earlier addresses.",
    Sign.OTHER_ERROR: "Read the error in the log of the first rank that reported it.",
    Sign.SIGNALLED: "Find out who signalled {who} alone: a person, a scheduler or a memory watchdog.",
    Sign.EXCEPTION: "Its traceback is in the log of {who}.",
    Sign.CPP_EXCEPTION: "A thread in C++ threw this. The rest is at the end of the log of {who}.",
    Sign.OOM_KILL: "Use less host memory, with fewer DataLoader workers for one, or raise the job's limit.",
    Sign.FULL_CONTAINER: "The container most likely ran out of memory. Use less, with fewer DataLoader"
    " workers for one, or raise its limit.",
    Sign.CONTAINER_ENDED: "The host is up. Find out why the container of {who} ended: its exit code and log,"
    " `kubectl describe pod`, and dmesg for a crash or an out-of-memory kill.",
    Sign.BUS_ERROR: "Look in dmesg on the host of {who}, and check that /dev/shm is not full.",
    Sign.DEATH: "Look at the end of the log of {who}, and in dmesg on its host for a crash or a kill.",
    Sign.LEFT_EARLY: "Either {who} stopped early or the others made {call} once too often."
    " Give all ranks the same number of batches, or use DDP's join().",
}
