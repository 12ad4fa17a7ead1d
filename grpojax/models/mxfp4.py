"""Reading MXFP4 (arXiv 2310.10537), in which gpt-oss's experts are released.

A block is 32 values in 16 bytes, the low half of each byte first, with one more byte for a power
of two that multiplies them all. bfloat16 holds every such product exactly.
"""

from functools import cache

import ml_dtypes
import numpy as np

BLOCK = 32


def unpacked(blocks: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Turn bytes [matrices, rows, blocks, 16] and [matrices, rows, blocks] into the matrices."""
    pairs = np.empty(blocks.shape, np.uint32)
    for matrix, codes, powers in zip(pairs, blocks, scales, strict=True):
        _pairs().take(powers[..., None].astype(np.uint16) << 8 | codes, out=matrix, mode="clip")
    return pairs.view(ml_dtypes.bfloat16).reshape(*blocks.shape[:2], -1)


@cache
def _pairs() -> np.ndarray:
    """Give the two values of every byte under every scale, as one word."""
    byte = np.arange(256, dtype=np.uint8)
    values = np.stack([byte & 15, byte >> 4], axis=-1).view(ml_dtypes.float4_e2m1fn)
    with np.errstate(over="ignore"):
        scaled = np.ldexp(values.astype(np.float32), np.arange(-127, 129)[:, None, None])
    return scaled.astype(ml_dtypes.bfloat16).view(np.uint32).ravel()
