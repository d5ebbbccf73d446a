import pytest

from rankwatch.common.failures import classify, proves_faulty_hardware, read_abort_message

TEXTS = {
    "timeout": [
        "[Rank 3] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE)",
        "[Rank 0] Work WorkNCCL(SeqNum=2) timed out in blocking wait.",
        "NCCL operation timed out",
        "Timed out waiting 4000ms for recv operation to complete",
        "[Rank 0]: Ranks 1, 2 failed to pass monitoredBarrier in 2000 ms",
    ],
    "peer_lost": [
        "NCCL error: remote process exited or there was a network error\nncclRemoteError: A call failed",
        "remote process exited or there was a network error",
        "Connection closed by peer [127.0.0.1]:4242",
        "Read error [127.0.0.1]:4242: Connection reset by peer",
        "ncclInternalError\nLast error:\nNet : Connection closed by remote peer node-b<42>",
    ],
    "network": [
        "ncclRemoteError\nLast error:\nNET/IB : Got completion from peer 10.0.0.1<42> with error 12",
        "NET/IB: Got completion from peer 10.0.0.1<42> with status=12 opcode=0",
        "ncclSystemError: System call failed\nLast error:\nNET/OFI Request 0x7f completed with error. RC: 5",
        "ncclSystemError\nLast error:\nsocketStartConnect: Connect to 10.0.0.1<42> failed : No route to host",
    ],
    "system": [
        "ncclSystemError: System call (e.g. socket, malloc) or external library call failed",
        "NCCL error in: ProcessGroupNCCL.cpp:1, unhandled system error",
        "Error while creating shared memory segment /dev/shm/nccl-abc (size 9637888)",
    ],
    "device": [
        "ncclUnhandledCudaError: Call to CUDA function failed.",
        "CUDA error: uncorrectable ECC error encountered",
        "NCCL error: unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
        "HIP error: an illegal memory access was encountered",
        "watchdog thread terminated with exception: CUDA error: an illegal memory access was encountered",
    ],
    "out_of_memory": [
        "CUDA out of memory. Tried to allocate 2.00 GiB",
        "CUDA error: out of memory",
        "HIP out of memory. Tried to allocate 2.00 GiB",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 'out of memory'",
    ],
    "invalid_use": [
        "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.",
        "Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1a000",
        "Multiple Ranks are using the same GPU/Partition",
        "CUDA error: device-side assert triggered",
        "CUDA error: invalid device ordinal",
        "HIP error: invalid device ordinal",
        "[enforce fail at pair.cc:446] op.preamble.length <= op.nbytes. 8012 vs 8",
        "Detected mismatch between collectives on ranks. Rank 0 is running collective",
    ],
    "store": [
        "DistStoreError: Socket Timeout",
        "[1] is setting up NCCL communicator and retrieving ncclUniqueId from [0]: Connection reset by peer",
        "[1] is setting up NCCL communicator and retreiving ncclUniqueId from [0]",
    ],
    "aborted": [
        "NCCL communicator was aborted on rank 3.",
        "Received a dump signal due to a collective timeout from rank 2",
    ],
    "other": ["loss is NaN", ""],
}


@pytest.mark.parametrize(("code", "text"), [(code, text) for code, texts in TEXTS.items() for text in texts])
def test_error_texts_are_classified(code, text):
    assert classify(text).label == code


def test_of_all_these_only_an_ecc_error_proves_faulty_hardware():
    proving = [text for texts in TEXTS.values() for text in texts if proves_faulty_hardware(text)]
    assert proving == ["CUDA error: uncorrectable ECC error encountered"]


def test_an_abort_message_loses_the_watchdogs_prefix_and_torchs_advice():
    message = (
        "c10::DistBackendError\n[PG ID 0 PG GUID 0(default_pg) Rank 1] Process group watchdog thread"
        " terminated with exception: CUDA error: device-side assert triggered\n"
        "CUDA kernel errors might be asynchronously reported at some other API call\nframe #0: c10::Error"
    )
    assert read_abort_message(message) == ("DistBackendError", "CUDA error: device-side assert triggered")
