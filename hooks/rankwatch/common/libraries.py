"""Libraries whose kernels wait for other GPUs without torch's knowing. Standard library only."""

from __future__ import annotations

import enum


def _loaded(name: str) -> str:
    return f"it has loaded {name}, in which a GPU can wait unseen"


class Library(enum.Enum):
    """Each value is the blind spot of a rank that has it."""

    CUPY = _loaded("CuPy's NCCL binding")
    DEEP_EP = _loaded("DeepEP")
    FLASHINFER = _loaded("FlashInfer's communication kernels")
    MSCCLPP = _loaded("MSCCL++")
    NCCL4PY = _loaded("nccl4py")
    NVSHMEM = _loaded("NVSHMEM")
    PPLX = _loaded("pplx-kernels")
    SGLANG = _loaded("SGLang's own collectives")
    SYMMETRIC_MEMORY = "it uses symmetric memory, whose kernels are unobserved"
    TENSORRT_LLM = _loaded("TensorRT-LLM's own collectives")
    USERBUFFERS = _loaded("Transformer Engine's userbuffers")
    VLLM = _loaded("vLLM's own collectives")


LIBRARY_BLIND_SPOTS = frozenset(library.value for library in Library)
