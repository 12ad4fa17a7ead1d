"""What a block is, and the kinds of part that it can declare."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import jax

from grpojax.models.ops.rope import Rotation

Modules = Mapping[str, Callable[..., jax.Array]]
"""One layer's parts with their weights, by name."""


@dataclass(frozen=True)
class Norm:
    """An RMSNorm over a logical axis. If it is `plain`, the spec's `norm_offset` does not apply."""

    axis: str = "hidden"
    plain: bool = False
    epsilon: float | None = None


@dataclass(frozen=True)
class Linear:
    """A linear map between two logical axes. It can take an adapter, and be held in 4 bits."""

    outputs: str
    inputs: str
    bias: bool = False
    float32: bool = False
    """Whether its results stay unrounded."""


@dataclass(frozen=True)
class Values:
    """A small tensor that the block uses as it likes. Its module takes nothing, and gives it."""

    axes: tuple[str, ...]
    role: Literal["values", "constant", "exact"] = "values"


@dataclass(frozen=True)
class Experts:
    """Gated MLPs. Their module takes the tokens, each one's experts, and those experts' weights."""


Part = Norm | Linear | Values | Experts
Parts = dict[str, Part]


class Context(NamedTuple):
    """What a block cannot do from one token alone, or does differently when it samples.

    `attend` takes q, k, v and perhaps sinks [R, T, heads, 1]. `route` takes the router's
    probabilities, and perhaps other numbers to rank the experts by, and gives the experts.
    `convolve` and `remember` are those of a `Recurrence`, for this layer. `layer_input` is the
    layer's own embedding of the tokens, in a model that has such.
    """

    rotation: Rotation
    attend: Callable[..., jax.Array]
    route: Callable[..., jax.Array]
    convolve: Callable[..., jax.Array]
    remember: Callable[..., jax.Array]
    layer_input: Any = None


class Block(Protocol):
    """One residual branch of a layer."""

    def parts(self) -> Parts:
        """Declare the parts, by their names within a layer."""

    def __call__(self, modules: Modules, h_RTD: jax.Array, context: Context) -> jax.Array:
        """Give what the block adds to the hidden states."""


@runtime_checkable
class Sized(Protocol):
    """A block with logical axes of its own, or with other lengths than the spec's."""

    def sizes(self) -> dict[str, int]:
        """Give those lengths."""


@dataclass(frozen=True)
class Norms:
    """The names of the norms before and after a block, where it has them."""

    before: str | None
    after: str | None = None

    def parts(self) -> Parts:
        """Declare them."""
        return {name: Norm() for name in (self.before, self.after) if name}

    def around(self, modules: Modules, h: jax.Array, inner: Callable[..., jax.Array]) -> jax.Array:
        """Apply `inner` between them."""
        y = inner(modules[self.before](h) if self.before else h)
        return modules[self.after](y) if self.after else y
