"""Builds the stand-in for NCCL, once for each source, torch and Python. As a script, prints the path."""

import fcntl
import hashlib
import os
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "tests" / "standin" / "standin.cpp"


def build():
    import torch

    key = hashlib.sha256(SOURCE.read_bytes() + f"{torch.__version__} {sys.version}".encode()).hexdigest()[:12]
    folder = ROOT / ".tools" / "standin" / key
    if not (folder / "done").exists():
        from torch.utils import cpp_extension

        folder.mkdir(parents=True, exist_ok=True)
        (folder / "lock").unlink(missing_ok=True)
        os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)  # for ninja
        headers = []
        if not Path(torch.__file__).with_name("include").joinpath("pybind11").exists():  # as in conda's build
            import pybind11

            headers = [f"-I{pybind11.get_include()}"]
        cpp_extension.load(
            "standin",
            [str(SOURCE)],
            extra_cflags=["-O0", *headers],
            build_directory=str(folder),
        )
        (folder / "done").touch()
    return folder


if __name__ == "__main__":
    with SOURCE.open() as source:
        fcntl.flock(source, fcntl.LOCK_EX)  # two tests may ask at once
        print(build())
