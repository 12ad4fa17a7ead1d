"""Which fast kernel a run uses for each operation that has one."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from grpojax.models.ops.tiles import Kernel

MOSAIC = "Mosaic GPU"
"""Names the kernels of our own, in `mosaic/`."""
TILE = 128
"""The tokens of an expert's block in its kernel."""
FEATURES = 64
"""In our kernels, a matrix's sides and a head's size are multiples of this."""
PAGE = 64
"""The tokens of a page of the cache, as its kernel reads it."""
WIDEST_HEAD = 256
"""No kernel takes more features. Layers with wider heads attend in the plain form."""

Candidates = Mapping[str, Sequence[Any]]
"""The kernels to try, the fastest first, for each field of `Kernels` that has any."""


class Kernels(NamedTuple):
    """None stands for the operation's plain form, which runs on any device and in any type."""

    attention: Kernel | str | None = None
    experts: str | None = None
    delta_rule: str | None = None
    paged_attention: str | None = None

    @property
    def cudnn(self) -> Kernel | None:
        """How cuDNN is called, if it is."""
        return self.attention if isinstance(self.attention, Kernel) else None

    @staticmethod
    def fastest(candidates: Candidates) -> "Kernels":
        """Give what a run uses if no check fails."""
        return Kernels(**{operation: kernels[0] for operation, kernels in candidates.items()})


PLAIN = Kernels()
