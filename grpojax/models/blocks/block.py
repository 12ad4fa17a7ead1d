"""What a block is, and the two kinds of part that it can declare."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax

from grpojax.models.ops.rope import Rotation

Modules = Mapping[str, Callable[[jax.Array], jax.Array]]
"""One layer's parts with their weights, by name."""


@dataclass(frozen=True)
class Norm:
    """An RMSNorm over a logical axis."""

    axis: str = "hidden"


@dataclass(frozen=True)
class Linear:
    """A linear map between two logical axes. It can take an adapter, and be held in 4 bits."""

    outputs: str
    inputs: str
    bias: bool = False


Parts = dict[str, Norm | Linear]


class Context(NamedTuple):
    """What ties a layer's tokens together: their positions, and attention from q, k and v."""

    rotation: Rotation
    attend: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


class Block(Protocol):
    """One residual branch of a layer."""

    def parts(self) -> Parts:
        """Declare the parts, by their names within a layer."""

    def __call__(self, modules: Modules, h_RTD: jax.Array, context: Context) -> jax.Array:
        """Give what the block adds to the hidden states."""
