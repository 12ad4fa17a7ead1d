"""The GPUs of this host, found without taking any of them."""

import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from grpojax.errors import Refusal

GIB = 2**30


@dataclass(frozen=True)
class Gpu:
    """`id` selects the GPU in CUDA_VISIBLE_DEVICES."""

    id: str
    name: str
    bytes: int


def query(*fields: str) -> list[list[str]]:
    """Ask nvidia-smi about every GPU. A host without it has none."""
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.split(", ") for line in answer.stdout.splitlines()]


def installed() -> list[Gpu]:
    """List the host's GPUs in the order of their bus addresses."""
    found = query("uuid", "name", "memory.total")
    # A GPU that shares the host's memory reports none of its own.
    return [
        Gpu(uuid, name, int(mib) * 2**20 if mib.isdigit() else 64 * GIB)
        for uuid, name, mib in found
    ]


def free_bytes(gpus: Sequence[Gpu]) -> int:
    """Sum the memory that is free on some GPUs now."""
    ids = {gpu.id for gpu in gpus}
    return sum(int(mib) * 2**20 for uuid, mib in query("uuid", "memory.free") if uuid in ids)


def visible(gpus: Sequence[Gpu], setting: str | None) -> list[Gpu]:
    """Apply CUDA_VISIBLE_DEVICES: numbers or UUID prefixes, and nothing from a -1 on."""
    if setting is None or not gpus:
        return list(gpus)
    chosen: list[Gpu] = []
    for entry in (entry.strip() for entry in setting.split(",")):
        if entry in ("", "-1", "NoDevFiles"):
            break
        matches = [g for n, g in enumerate(gpus) if entry == str(n) or g.id.startswith(entry)]
        if len(matches) != 1 or matches[0] in chosen:
            raise Refusal(
                f"CUDA_VISIBLE_DEVICES: {entry!r} does not name one more of this host's "
                f"{len(gpus)} GPUs. Use numbers or GPU UUIDs; MIG slices are not supported."
            )
        chosen += matches
    return chosen


def imagined(description: str) -> list[Gpu]:
    """Make the GPUs that `8x80GB` describes. As on the box, a GB is 2³⁰ bytes."""
    if not (
        match := re.fullmatch(r"([1-9]\d{0,3})[x×](\d+(?:\.\d+)?)Gi?B", description, re.IGNORECASE)
    ):
        raise Refusal(f"--devices {description!r}: write a count and a size, as in 8x80GB.")
    return [Gpu(str(n), f"{match[2]}GB", int(float(match[2]) * GIB)) for n in range(int(match[1]))]
