"""One cuDNN attention call over some tiles of a row, in its packed or its padded form.

These are JAX's private primitives, because its public function cannot serve tiles that are merged.
It rounds the log-sum-exp to bfloat16, and its backward pass knows only its own call's output. In
JAX 0.10 it also scales the keys' offsets by the number of query heads.

Arrays come and go in the row's order: [T, heads, E], and [T, heads] for the log-sum-exp. What
cuDNN leaves unwritten is replaced here, so that tokens outside the tiles get a neutral value.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as primitives

from grpojax.models.ops.attention import HIDDEN
from grpojax.models.ops.tiles import Kind, Tile


@dataclass(frozen=True)
class Call:
    """`tiles` has `kind.count` entries. Those not in use come last, at the row's end, and empty."""

    kind: Kind
    tiles: Tile
    packed: bool

    def forward(self, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Give attention's output and log-sum-exp over these tiles' keys alone."""
        queries, _ = self._sides(len(q))
        mixed, log_mass = primitives._dot_product_attention_fwd_p.bind(
            *self._operands(q, k, v), **self._settings(q), is_training=True
        )
        return queries.leave(mixed), queries.collect(log_mass.mT, HIDDEN)

    def backward(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        mixed: jax.Array,
        log_mass: jax.Array,
        d_mixed: jax.Array,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Give these tiles' part of the gradients. `mixed` and `log_mass` are over all keys."""
        queries, keys = self._sides(len(q))
        d_q, d_k, d_v = primitives._dot_product_attention_bwd_p.bind(
            *self._operands(q, k, v),
            queries.spread(log_mass).mT,
            queries.enter(mixed),
            queries.enter(d_mixed),
            **self._settings(q),
        )
        return queries.leave(d_q), keys.leave(d_k), keys.leave(d_v)

    def _sides(self, tokens: int) -> tuple["_Side", "_Side"]:
        q_start, q_length, k_start, k_length = self.tiles
        return (
            _Side(q_start, q_length, tokens, self.kind.size, self.packed),
            _Side(k_start, k_length, tokens, self.kind.size, self.packed),
        )

    def _operands(self, q: jax.Array, k: jax.Array, v: jax.Array) -> list[jax.Array]:
        (queries, keys), absent = self._sides(len(q)), jnp.zeros(0, q.dtype)
        offsets = [queries.offsets(q), keys.offsets(k)] if self.packed else [absent, absent]
        arrays = queries.enter(q), keys.enter(k), keys.enter(v)
        # A bias and two page tables are absent.
        return [*arrays, absent, queries.lengths(), keys.lengths(), *offsets, absent, absent]

    def _settings(self, q: jax.Array) -> dict[str, Any]:
        masks = primitives.MaskType
        return {
            "scale": q.shape[-1] ** -0.5,
            "mask_type": masks.PADDING if self.kind.mask == "full" else masks.PADDING_CAUSAL,
            "layout": primitives.AttentionLayout.BTNH.value,
            "sliding_window_length": None,
            "seed": 0,
            "dropout_rate": 0.0,
            "variadic_args": (False, False),  # No bias, and no gradient of one.
        }


@dataclass(frozen=True)
class _Side:
    """The queries or the keys of a call's tiles, in a row of `tokens`."""

    start: jax.Array
    length: jax.Array
    tokens: int
    size: int
    packed: bool

    def enter(self, x: jax.Array) -> jax.Array:
        """Give an array as the call takes it.

        XLA reads the longest tile from the second axis. Offsets count from the array's start, so a
        packed row only has to be viewed in that shape.
        """
        return x.reshape(-1, self.size, *x.shape[1:]) if self.packed else self.spread(x)

    def leave(self, x: jax.Array) -> jax.Array:
        """Undo `enter`."""
        if not self.packed:
            return self.collect(x, 0)
        return _where(self._places()[2], x.reshape(-1, *x.shape[2:]), 0)

    def spread(self, x: jax.Array) -> jax.Array:
        """Gather [T, ...] into [tiles, size, ...], padded with zeros."""
        within = jnp.arange(self.size)
        taken = x.at[self.start[:, None] + within].get(mode="clip")
        return _where(within < self.length[:, None], taken, 0)

    def collect(self, x: jax.Array, outside: float) -> jax.Array:
        """Gather [tiles, size, ...] into [T, ...]."""
        tile, within, is_inside = self._places()
        return _where(is_inside, x.at[tile, within].get(mode="clip"), outside)

    def lengths(self) -> jax.Array:
        """Give the tiles' lengths. In the padded form an unused tile gets one token of zeros."""
        if self.packed:
            return self.length.reshape(self.tokens // self.size, -1)
        return jnp.maximum(self.length, 1)

    def offsets(self, x: jax.Array) -> jax.Array:
        """Give each tile's first element, and then the array's end, in the shape that XLA wants."""
        batch = self.tokens // self.size
        starts = jnp.pad(self.start, (0, batch), constant_values=self.tokens)
        return starts.reshape(batch, -1) * (x.size // len(x))

    def _places(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Give each token's tile, its place in it, and whether it is in one at all."""
        token = jnp.arange(self.tokens)
        tile = jnp.maximum((token[:, None] >= self.start).sum(axis=1) - 1, 0)
        within = token - self.start[tile]
        return tile, within, (within >= 0) & (within < self.length[tile])


def _where(keep: jax.Array, x: jax.Array, other: float) -> jax.Array:
    return jnp.where(keep.reshape(keep.shape + (1,) * (x.ndim - keep.ndim)), x, other)
