"""The shared-memory segment: one safetensors image, and the checks on what it holds."""

import ctypes
import json
import math
import mmap
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

Layout = Mapping[str, tuple[str, tuple[int, ...]]]
"""Each tensor's type and shape, by name."""

_TYPES = {"float32": ("F32", np.uint32), "bfloat16": ("BF16", np.uint16)}
_CLOSE_ON_EXEC = 1


def checksum(words: np.ndarray) -> int:
    """Sum a tensor's bits, with an odd factor for each row, modulo 2³²."""
    return weighted_sum(np.atleast_2d(words).sum(-1, dtype=np.uint32))


def weighted_sum(row_sums: np.ndarray, first_row: int = 0) -> int:
    """Give some rows' part of a checksum, from the sum of each one's bits."""
    factors = 2 * np.arange(first_row, first_row + len(row_sums), dtype=np.uint32) + 1
    return int((row_sums * factors).sum(dtype=np.uint32))


def views(image: Any) -> dict[str, np.ndarray]:
    """Give each tensor of an image as unsigned words, without copying."""
    size = int.from_bytes(image[:8], "little")
    words = dict(_TYPES.values())
    return {
        name: np.ndarray(
            entry["shape"], words[entry["dtype"]], image, 8 + size + entry["data_offsets"][0]
        )
        for name, entry in json.loads(image[8 : 8 + size]).items()
    }


def memory_file(purpose: str) -> int:
    """Open a nameless file in memory. conda's Python has no `os.memfd_create`, so ask libc."""
    libc = ctypes.CDLL(None, use_errno=True)
    if (descriptor := libc.memfd_create(f"grpojax-{purpose}".encode(), _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


def attach(path: str) -> mmap.mmap:
    """Map the trainer's segment. It is writable only because torch asks for that."""
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), 0)


class Segment:
    """The trainer's end. /dev/shm's size does not bound it, and it dies with its last holder."""

    def __init__(self, layout: Layout, purpose: str = "weights") -> None:
        entries, end = {}, 0
        for name, (dtype, shape) in layout.items():
            code, word = _TYPES[dtype]
            start, end = end, end + math.prod(shape) * np.dtype(word).itemsize
            entries[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
        header = json.dumps(entries).encode()
        header += b" " * (-(8 + len(header)) % 64)
        self._descriptor = memory_file(purpose)
        os.ftruncate(self._descriptor, 8 + len(header) + end)
        # vLLM's ranks are grandchildren and inherit no descriptor, so all open it by this path.
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        image = mmap.mmap(self._descriptor, 0)
        image[: 8 + len(header)] = len(header).to_bytes(8, "little") + header
        self.tensors = views(image)

    def close(self) -> None:
        """Let go of the memory."""
        self.tensors = {}
        os.close(self._descriptor)
