"""The JAX engine's KV cache, in two forms.

Axes: W groups of a wave, N key-value heads, G completions of a group, B tokens, E a head's
features. A depth counts layers through all loops. Its values are [W, N, B, E] for prompts and [W,
N, G, B, E] for completions. Keys have their last two axes swapped, as their product wants them.

`write` needs references in place of arrays, and XLA keeps it in place only if a layer writes before
it reads. `see` attends to the keys before `end`; its `visible` turns their positions into a mask.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from grpojax.models.ops.attention import Softmax

BLOCK = 64
SHORT = 256
"""The most tokens for which reading all of a cache costs less than copying its filled blocks."""
Visible = Callable[[jax.Array], jax.Array]


def blocks_for(tokens: Any) -> Any:
    """Count the blocks that hold `tokens`, a number that may be traced."""
    return -(-tokens // BLOCK)


class Blocks(NamedTuple):
    """Two arrays that begin with [depth, block]. Only filled blocks are read, through a copy."""

    keys: Any
    values: Any

    def write(self, depth: Any, at: jax.Array, k: jax.Array, v: jax.Array) -> None:
        """Store [..., tokens, E] from position `at`, within one block."""
        n, offset = divmod(at, self.values.shape[-2])
        tokens = jax.ds(offset, v.shape[-2])
        self.keys[depth, n, ..., tokens] = k.mT
        self.values[depth, n, ..., tokens, :] = v

    def see(self, depth: Any, seen: Softmax, q: jax.Array, end: Any, visible: Visible) -> Softmax:
        """Attend block by block."""
        keys, values, size = self.keys[...], self.values[...], self.values.shape[-2]

        def add(n: jax.Array, seen: Softmax) -> Softmax:
            mask = visible(n * size + jnp.arange(size))
            return seen.add(q, keys[depth, n].mT, values[depth, n], mask)

        return jax.lax.fori_loop(0, blocks_for(end), add, seen)

    def whole(self, tokens: int) -> "Whole":
        """Join each depth's blocks, and keep room for `tokens`."""
        return Whole(
            list(jnp.concatenate(self.keys.swapaxes(0, 1), -1)[..., :tokens]),
            list(jnp.concatenate(self.values.swapaxes(0, 1), -2)[..., :tokens, :]),
        )


class Whole(NamedTuple):
    """Two arrays for each depth, read where they lie. Only unstacked layers can index the lists."""

    keys: list[Any]
    values: list[Any]

    def write(self, depth: Any, at: jax.Array, k: jax.Array, v: jax.Array) -> None:
        """Store [..., tokens, E] from position `at`."""
        tokens = jax.ds(at, v.shape[-2])
        self.keys[depth][..., tokens] = k.mT
        self.values[depth][..., tokens, :] = v

    def see(self, depth: Any, seen: Softmax, q: jax.Array, end: Any, visible: Visible) -> Softmax:
        """Attend in one product."""
        keys, values = self.keys[depth][...], self.values[depth][...]
        return seen.add(q, keys.mT, values, visible(jnp.arange(values.shape[-2])))


Cache = Blocks | Whole
