"""Finds the few lines that matter in a log of any size. Only those are decoded and parsed."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

from rankwatch.offline.logs.parser import LogParser

CHUNK_BYTES = 1024 * 1024
MAX_LINE_BYTES = 64 * 1024

# Each costs a pass over the log, and a longer one is quicker to find.
_MARKERS = (
    b"ProcessGroupNCCL.cpp:",
    b"collective operation timeout",
    b"ast enqueued ",
    b"Operation timed out after",
    b"Traceback (most recent call last)",
    b"torch/distributed/elastic/",
    b"torch.distributed.elastic.",
    b"(local_rank: ",
    b"Setting OMP_NUM_THREADS",
    b" NCCL WARN ",
    b" - Init COMPLETE",
    b": error: ",
)
# The table's heading, time and host come before the line that is found.
_BYTES_BEFORE_A_ROW = 1024
_LINE_END = re.compile(rb"[\r\n]")


def scan(file: BinaryIO, parser: LogParser, on_progress: Callable[[int], None]) -> None:
    unseen = b""
    for chunk in _whole_lines(file, on_progress):
        unseen = _scan_chunk(unseen + chunk, parser)


def _whole_lines(file: BinaryIO, on_progress: Callable[[int], None]) -> Iterator[bytes]:
    rest = b""
    while data := file.read(CHUNK_BYTES):
        on_progress(len(data))
        # A file that several hosts write gets runs of zeros, and UTF-16 is half zeros.
        data = rest + data.replace(b"\0", b"")
        end = max(data.rfind(b"\n"), data.rfind(b"\r", -MAX_LINE_BYTES)) + 1
        rest = data[end:][-MAX_LINE_BYTES:]
        yield data[:end]
    yield rest + b"\n"


def _scan_chunk(chunk: bytes, parser: LogParser) -> bytes:
    """Returns the end of what was skipped, in which a row of the table may have begun."""
    found = {marker: at for marker in _MARKERS if (at := chunk.find(marker)) >= 0}
    position = 0
    while position < len(chunk):
        if not parser.wants_next_line:
            found = {
                marker: ahead
                for marker, at in found.items()
                if (ahead := at if at >= position else chunk.find(marker, position)) >= 0
            }
            if not found:
                return chunk[max(position, len(chunk) - _BYTES_BEFORE_A_ROW) :]
            marker = min(found, key=found.__getitem__)
            at = max(found[marker] - _BYTES_BEFORE_A_ROW * (marker == b"(local_rank: "), position)
            position = max(chunk.rfind(b"\n", position, at) + 1, position)
            position = max(chunk.rfind(b"\r", position, at) + 1, position)
        line_end = _LINE_END.search(chunk, position)
        end = line_end.start() if line_end else len(chunk)
        if end > position:
            parser.feed(chunk[max(position, end - MAX_LINE_BYTES) : end].decode(errors="replace"))
        position = end + 1
    return b""
