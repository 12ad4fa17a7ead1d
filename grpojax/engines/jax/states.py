"""Gated DeltaNet's memory in the JAX engine: one row for each prompt, and one for each completion.

A completion's first token reads its prompt's row, and from then on it has its own. A row past the
last reads as zeros, and is never written. Axes: L lanes, T tokens or slots of a lane, D channels, W
a convolution's taps, and those of `models/ops/delta_rule.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from grpojax.models.ops.delta_rule import CHUNK, Chunks, Inputs, convolution, one_step
from grpojax.models.spec import Spec


class States(NamedTuple):
    """The convolutions' last inputs [L, depth, rows, W − 1, D], and the states [..., N, E, F]."""

    tails: Any
    states: Any

    @staticmethod
    def empty(spec: Spec, lanes: int, rows: int, dtype: str) -> "States | None":
        """Make the pools, if the model has such layers."""
        if not (delta := spec.delta_net):
            return None
        each = lanes, spec.recurrent_layers, rows
        return States(
            jnp.zeros((*each, delta.taps - 1, delta.sizes()["delta_channels"]), dtype),
            jnp.zeros((*each, delta.value_heads, delta.key_size, delta.value_size)),
        )


class Runs(NamedTuple):
    """Neighbouring tokens of one sequence: `count` from the `first`, between two rows of state."""

    first: Any
    count: Any
    source: Any
    target: Any


def _read(pool: jax.Array, depth: Any, rows: jax.Array) -> jax.Array:
    return pool.at[depth, rows].get(mode="fill", fill_value=0)


def _write(pool: jax.Array, depth: Any, rows: jax.Array, values: jax.Array) -> jax.Array:
    return pool.at[depth, rows].set(values, mode="drop", unique_indices=True)


@dataclass(frozen=True)
class Stepping:
    """The recurrence for one token in each slot. `held` are references to the pools."""

    held: Any
    runs: Any

    def convolve(self, depth: Any, x_LTD: jax.Array, taps_DW: jax.Array) -> jax.Array:
        """Mix each slot's token with its last few."""

        def step(tails: jax.Array, x_TD: jax.Array) -> tuple[jax.Array, jax.Array]:
            window = jnp.concatenate([tails, x_TD[:, None]], axis=1)
            return window[:, 1:], (window * taps_DW.T).sum(1).astype(x_TD.dtype)

        return self._each_lane(self.held.tails, depth, step, x_LTD)

    def remember(self, depth: Any, tokens: Inputs) -> jax.Array:
        """Apply the delta rule."""
        return self._each_lane(self.held.states, depth, one_step, tokens)

    def _each_lane(self, held: Any, depth: Any, step: Callable[..., Any], inputs: Any) -> jax.Array:
        def lane(pool: jax.Array, runs: Runs, inputs: Any) -> tuple[jax.Array, jax.Array]:
            after, results = step(_read(pool, depth, runs.source), inputs)
            return _write(pool, depth, runs.target, after), results

        held[...], results = jax.vmap(lane)(held[...], self.runs, inputs)
        return results


@dataclass(frozen=True)
class Prefilling:
    """The recurrence over runs of up to a chunk, in order, so that one may go on from another."""

    held: Any
    runs: Any

    def convolve(self, depth: Any, x_LTD: jax.Array, taps_DW: jax.Array) -> jax.Array:
        """Convolve each run, after the tail that came before it."""

        def run(tail: jax.Array, x_CD: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array]:
            window = jnp.concatenate([tail, x_CD])
            after = jax.lax.dynamic_slice_in_dim(window, count, len(tail))
            return after, convolution(window, taps_DW)

        return self._each_run(self.held.tails, depth, run, x_LTD, x_LTD)

    def remember(self, depth: Any, tokens: Inputs) -> jax.Array:
        """Apply the delta rule. Tokens past a run's end leave the state as it is."""

        def run(state: jax.Array, own: Inputs, count: jax.Array) -> tuple[jax.Array, jax.Array]:
            is_own = (jnp.arange(CHUNK) < count)[:, None]
            own = own._replace(g=own.g * is_own, beta=own.beta * is_own)
            chunk = Chunks.of(own)
            after, news = chunk.steps.take(state)
            return after, chunk.results(state, news)

        return self._each_run(self.held.states, depth, run, tokens, tokens.v)

    def _each_run(
        self, held: Any, depth: Any, run: Callable[..., Any], inputs: Any, like: jax.Array
    ) -> jax.Array:
        """Each run writes a whole chunk of results. The next overwrites what is not the first's."""
        used = (self.runs.count > 0).sum(1).max()

        def lane(pool: jax.Array, runs: Runs, inputs: Any, results: jax.Array) -> Any:
            def one(number: jax.Array, so_far: tuple[jax.Array, jax.Array]) -> Any:
                first, count, source, target = (field[number] for field in runs)
                own = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, CHUNK), inputs)
                after, more = run(_read(so_far[0], depth, source), own, count)
                results = jax.lax.dynamic_update_slice_in_dim(so_far[1], more, first, 0)
                return _write(so_far[0], depth, target, after), results

            return jax.lax.fori_loop(0, used, one, (pool, results))

        def padded(x: jax.Array) -> jax.Array:
            return jnp.pad(x, [(0, 0), (0, CHUNK), *[(0, 0)] * (x.ndim - 2)])

        inputs, empty = jax.tree.map(padded, (inputs, jnp.zeros_like(like)))
        held[...], results = jax.vmap(lane)(held[...], self.runs, inputs, empty)
        return results[:, :-CHUNK]
