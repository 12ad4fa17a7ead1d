"""Which fast kernel a run uses for each operation that has one."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from grpojax.models.ops.tiles import Kernel

Candidates = Mapping[str, Sequence[Any]]
"""The kernels to try, the fastest first, for each field of `Kernels` that has any."""


class Kernels(NamedTuple):
    """None stands for the operation's plain form, which runs on any device and in any type."""

    attention: Kernel | None = None

    @staticmethod
    def fastest(candidates: Candidates) -> "Kernels":
        """Give what a run uses if no check fails."""
        return Kernels(**{operation: kernels[0] for operation, kernels in candidates.items()})


PLAIN = Kernels()
