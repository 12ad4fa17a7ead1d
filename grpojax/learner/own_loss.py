"""A user's loss on packed rows. Axes: R rows, T slots, S sequences of a row, C their tokens."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp

USUAL = "logprobs", "old_logprobs", "advantages"
COSTLY = "entropy", "reference_logprobs", "engine_logprobs", "mask"
_MOST_ENTRIES = 2**22
Figures = dict[str, jax.Array]


@dataclass(frozen=True, eq=False)
class OwnLoss:
    """`function` gives each token's loss, perhaps with a dict of metrics. It `wants` some keywords.

    If it wants the mask, it sees one sequence at a time, as [1, `length`], so that its result
    cannot depend on which others share a micro-batch. An update has at most `sequences`.
    """

    function: Callable[..., Any]
    wants: frozenset[str]
    length: int
    sequences: int

    @property
    def reads_reference(self) -> bool:
        """Whether it needs the initial weights to be kept."""
        return "reference_logprobs" in self.wants

    @property
    def sequences_a_row(self) -> int | None:
        """The most sequences that a packed row may hold, if there is a bound."""
        bound = min(self.sequences, max(_MOST_ENTRIES // self.length, 16))
        return bound if "mask" in self.wants else None

    @cached_property
    def metric_names(self) -> list[str]:
        """What it logs. Finding out traces the function, which raises its errors."""
        inputs = dict.fromkeys([*USUAL, *COSTLY], jax.ShapeDtypeStruct((2, 3), jnp.float32))
        inputs["mask"], sequence = (jax.ShapeDtypeStruct((2, 3), t) for t in (bool, jnp.int32))
        return list(jax.eval_shape(self, inputs, sequence, inputs["mask"], 1)[1])

    def __call__(
        self, inputs: Mapping[str, jax.Array], sequence_RT: Any, used_RT: Any, step: Any = 1
    ) -> tuple[jax.Array, Figures]:
        """Give the loss and the metrics of each slot."""
        if "mask" not in self.wants:
            return self.apply(step, inputs)
        each_row = jax.vmap(partial(self._row, step))
        results: tuple[jax.Array, Figures] = each_row(inputs, sequence_RT, used_RT)
        return results

    def apply(self, step: Any, inputs: Mapping[str, jax.Array]) -> tuple[jax.Array, Figures]:
        """Call the function on arrays of one shape, and give its results that shape."""
        shape, result = inputs["logprobs"].shape, self.function(**inputs, step=step)
        loss, metrics = result if isinstance(result, tuple) else (result, {})
        of_a_sequence = ((), (1,), (1, 1)) if "mask" in self.wants else ()
        if jnp.shape(loss) not in (shape, *of_a_sequence):
            raise ValueError(
                "it must return one loss for each token, in the shape of its inputs. To work on "
                "whole sequences, it must take `mask`"
            )
        if not of_a_sequence and (bad := [n for n, x in metrics.items() if jnp.shape(x) != shape]):
            raise ValueError(f"the metric {bad[0]!r} must have a value for each token, not a mean")
        named = {f"loss/{name}": jnp.broadcast_to(x, shape) for name, x in metrics.items()}
        return jnp.broadcast_to(loss, shape), named

    def _row(
        self, step: Any, inputs: Mapping[str, jax.Array], sequence_T: jax.Array, used_T: jax.Array
    ) -> Any:
        slots, count = len(sequence_T), self.sequences_a_row or 0
        ordered_T = jnp.where(used_T, sequence_T, count)
        edges = jnp.searchsorted(ordered_T, jnp.arange(count + 1))
        slot_SC = edges[:-1, None] + jnp.arange(self.length)
        inside_SC = slot_SC < edges[1:, None]
        spread = {
            name: jnp.where(inside_SC, x[jnp.minimum(slot_SC, slots - 1)], jnp.zeros((), x.dtype))
            for name, x in inputs.items()
        }
        # A mean over an empty sequence would be NaN, and so would its gradient, though unused.
        is_empty_S1 = ~spread["mask"].any(axis=1, keepdims=True)
        spread["mask"] |= is_empty_S1
        results = jax.vmap(partial(self.apply, step))({n: x[:, None] for n, x in spread.items()})
        token_T = jnp.where(used_T, jnp.arange(slots) - edges[sequence_T], 0)
        return jax.tree.map(lambda x: x[sequence_T, 0, token_T], results)
