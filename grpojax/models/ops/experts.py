"""Experts' MLPs, at a cost that follows the experts that are used.

Each token is assigned to K experts. The assignments are sorted by expert and cut into blocks, with
each expert's last block padded. A kernel multiplies all blocks by their experts' weights at once.
The plain form loops over them, for as many turns as are needed. `jax.lax.ragged_dot` would
multiply every token by every expert instead.

Axes: T tokens, K choices, D hidden features, I an expert's features, F twice that, U turns,
G blocks of a turn, B assignments of a block.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from grpojax.models.ops.kernels import TILE
from grpojax.models.ops.numerics import Numerics
from grpojax.models.ops.products import COSTLY, linear

_PADDING = 0.25
"""The most that padding may add to the work, however unevenly the tokens are routed."""
_LEAST_BLOCK, _LARGEST_BLOCK = 16, 256

Activation = Callable[[jax.Array], jax.Array]
"""From an expert's gate and up projections [..., F] to its features [..., I]."""


def swiglu(h: jax.Array) -> jax.Array:
    """Give silu(gate) × up. The gate is the first half."""
    gate, up = jnp.split(h, 2, axis=-1)
    return jax.nn.silu(gate) * up


@dataclass(frozen=True)
class Blocking:
    """The static sizes for `tokens` with `choices` among `experts`, which `learn` or are frozen."""

    tokens: int
    choices: int
    experts: int
    numerics: Numerics
    learn: bool
    by_kernel: bool = False
    activation: Activation = swiglu

    @property
    def size(self) -> int:
        """B."""
        if self.by_kernel:
            return TILE
        allowed = int(_PADDING * self.tokens * self.choices / self.experts) // 8 * 8
        return min(max(allowed, min(_LEAST_BLOCK, self.tokens)), _LARGEST_BLOCK)

    @property
    def together(self) -> int:
        """G. A GPU needs several blocks to be busy. With more than K, turns might go unfilled."""
        return 1 if self.numerics.on_cpus or self.by_kernel else self.choices

    @property
    def most_turns(self) -> int:
        """U."""
        assignments = self.tokens * self.choices
        blocks = min((assignments + self.experts * (self.size - 1)) // self.size, assignments)
        return max(-(-blocks // self.together), -(-self.tokens // self.size))


class _Dispatch(NamedTuple):
    """Who sits where. An unused block's expert, and an absent expert's seat, are past the end."""

    turns: jax.Array
    ends_E: jax.Array
    expert_UG: jax.Array
    token_UGB: jax.Array
    weight_UGB: jax.Array
    seat_TK: jax.Array

    @staticmethod
    def of(sizes: Blocking, chosen_TK: jax.Array, weights_TK: jax.Array) -> "_Dispatch":
        """Filling one column after the other keeps an expert's blocks in different turns."""
        count, size, columns = sizes.experts, sizes.size, sizes.together
        chosen = jnp.where((chosen_TK >= 0) & (chosen_TK < count), chosen_TK, count).ravel()
        by_expert, order = jax.lax.sort_key_val(chosen, jnp.arange(len(chosen)))
        starts = jnp.searchsorted(by_expert, jnp.arange(count + 1), method="compare_all")
        loads = jnp.append(jnp.diff(starts), 0)
        blocks = -(-loads // size)
        ends = blocks.cumsum()
        turns = jnp.maximum(jnp.maximum(-(-ends[-1] // columns), blocks.max()), 1)

        block_UG = jnp.arange(sizes.most_turns)[:, None] + turns * jnp.arange(columns)
        expert_UG = (ends[:-1] <= block_UG[..., None]).sum(-1)
        rank_UGB = (block_UG - (ends - blocks)[expert_UG])[..., None] * size + jnp.arange(size)
        assignment = order.at[starts[expert_UG][..., None] + rank_UGB].get(mode="clip")
        weight = jnp.where(
            rank_UGB < loads[expert_UG][..., None], weights_TK.ravel()[assignment], 0
        )

        block, offset = divmod(jnp.argsort(order) - starts[chosen], size)
        column, turn = divmod((ends - blocks)[chosen] + block, turns)
        seat = jnp.where(chosen < count, (turn * columns + column) * size + offset, weight.size)
        token = assignment // sizes.choices
        return _Dispatch(turns, ends[:-1], expert_UG, token, weight, seat.reshape(chosen_TK.shape))

    def of_tokens(self, seated: jax.Array) -> jax.Array:
        """Bring [U, G, B, ...] back to [T, K, ...]."""
        rows = seated.reshape(-1, *seated.shape[3:])
        return rows.at[self.seat_TK].get(mode="fill", fill_value=0)


def _taken(weights: jax.Array, experts_G: jax.Array) -> jax.Array:
    if len(experts_G) == 1:
        return jax.lax.dynamic_slice_in_dim(weights, experts_G[0], 1)
    return weights.at[experts_G].get(mode="clip")


def _added(sums: jax.Array, experts_G: jax.Array, more: jax.Array) -> jax.Array:
    if len(experts_G) == 1:  # Only a turn without any token is past the end, and that adds zeros.
        return jax.lax.dynamic_update_slice_in_dim(
            sums, _taken(sums, experts_G) + more, experts_G[0], 0
        )
    return sums.at[experts_G].add(more.astype(sums.dtype), mode="drop", unique_indices=True)


def _each(product: Any, x_GBI: jax.Array, weight_GOI: jax.Array) -> jax.Array:
    if len(x_GBI) == 1:  # A CPU's fast products have no batch axis.
        return product(x_GBI[0], weight_GOI[0])[None].astype(x_GBI.dtype)
    return jax.vmap(product)(x_GBI, weight_GOI)


def _gated(sizes: Blocking, h_GBF: jax.Array, weight_GB: jax.Array) -> jax.Array:
    return (sizes.activation(h_GBF) * weight_GB[..., None]).astype(h_GBF.dtype)


class _Operands(NamedTuple):
    """What both passes work on."""

    dispatch: _Dispatch
    x_TD: jax.Array
    gate_up: jax.Array
    down: jax.Array
    first: jax.Array
    bias_EF: jax.Array | None = None

    def biased(self, h_GBF: jax.Array, experts_G: jax.Array) -> jax.Array:
        """Add each block's expert's bias."""
        if self.bias_EF is None:
            return h_GBF
        return (h_GBF + _taken(self.bias_EF, experts_G)[:, None]).astype(h_GBF.dtype)

    def learners(self) -> list[jax.Array]:
        """List what gets a gradient if the experts learn."""
        return [x for x in (self.gate_up, self.down, self.bias_EF) if x is not None]


def _forward_in_turns(sizes: Blocking, given: _Operands) -> tuple[jax.Array, jax.Array]:
    """Give each seat's gate and up projections, and its result."""
    dispatch, x_TD, gate_up, down, first, _ = given
    product = partial(_each, sizes.numerics.expert_product)

    def one_turn(turn: jax.Array, seated: tuple[jax.Array, jax.Array]) -> Any:
        experts = first + dispatch.expert_UG[turn]
        h = product(x_TD[dispatch.token_UGB[turn]], _taken(gate_up, experts))
        h = given.biased(h, dispatch.expert_UG[turn])
        y = product(_gated(sizes, h, dispatch.weight_UGB[turn]), _taken(down, experts))
        return seated[0].at[turn].set(h), seated[1].at[turn].set(y)

    empty = (
        jnp.zeros((*dispatch.token_UGB.shape, w.shape[1]), x_TD.dtype) for w in (gate_up, down)
    )
    return jax.lax.fori_loop(0, dispatch.turns, one_turn, tuple(empty))


def _backward_in_turns(sizes: Blocking, given: _Operands, h: jax.Array, d_y: jax.Array) -> Any:
    """Give the gradients of each seat's input and weight, and of the matrices that learn."""
    dispatch, x_TD, gate_up, down, first, _ = given
    product = partial(_each, linear)

    def one_turn(turn: jax.Array, sums: Any) -> Any:
        experts, tokens = dispatch.expert_UG[turn], dispatch.token_UGB[turn]
        gated, ungate = jax.vjp(partial(_gated, sizes), h[turn], dispatch.weight_UGB[turn])
        d_gated, d_down = jax.vjp(product, gated, _taken(down, first + experts))[1](d_y[tokens])
        d_h, d_weight = ungate(d_gated)
        d_x, d_gate_up = jax.vjp(product, x_TD[tokens], _taken(gate_up, first + experts))[1](d_h)
        learned = zip(sums[2], (d_gate_up, d_down, d_h.sum(1, jnp.float32)), strict=False)
        matrices = tuple(_added(total, experts, more) for total, more in learned)
        return sums[0].at[turn].set(d_x), sums[1].at[turn].set(d_weight), matrices

    seats = dispatch.token_UGB.shape
    matrices = tuple(jnp.zeros(w.shape) for w in given.learners() if sizes.learn)
    empty = jnp.zeros((*seats, x_TD.shape[1]), x_TD.dtype), jnp.zeros(seats), matrices
    return jax.lax.fori_loop(0, dispatch.turns, one_turn, empty)


def _forward_by_kernel(sizes: Blocking, given: _Operands) -> tuple[jax.Array, jax.Array]:
    """A turn has one block here. Padding repeats some token, with a weight of 0."""
    from grpojax.models.ops.mosaic.grouped_matmul import by_expert

    dispatch, x_TD, gate_up, down, first, _ = given
    product = partial(by_expert, ends_E=dispatch.ends_E, first=first, transposed=True)
    h = given.biased(product(x_TD[dispatch.token_UGB[:, 0]], gate_up), dispatch.expert_UG[:, 0])
    return h[:, None], product(_gated(sizes, h, dispatch.weight_UGB[:, 0]), down)[:, None]


def _backward_by_kernel(sizes: Blocking, given: _Operands, h: jax.Array, d_y: jax.Array) -> Any:
    from grpojax.models.ops.mosaic.grouped_matmul import by_expert, over_tokens

    dispatch, x_TD, gate_up, down, first, _ = given
    product = partial(by_expert, ends_E=dispatch.ends_E, first=first, transposed=False)
    x, d_y = (rows[dispatch.token_UGB[:, 0]] for rows in (x_TD, d_y))
    gated, ungate = jax.vjp(partial(_gated, sizes), h[:, 0], dispatch.weight_UGB[:, 0])
    d_h, d_weights = ungate(product(d_y, down))
    pairs = [(d_h, x), (d_y, gated)] if sizes.learn else []
    matrices = [over_tokens(*pair, dispatch.ends_E) for pair in pairs]
    if sizes.learn and given.bias_EF is not None:
        by_block = d_h.sum(1, jnp.float32)
        matrices.append(jax.ops.segment_sum(by_block, dispatch.expert_UG[:, 0], sizes.experts))
    return product(d_h, gate_up)[:, None], d_weights[:, None], matrices


def _forward(sizes: Blocking, *inputs: jax.Array) -> tuple[jax.Array, Any]:
    x_TD, chosen_TK, weights_TK, *matrices = inputs
    given = _Operands(_Dispatch.of(sizes, chosen_TK, weights_TK), x_TD, *matrices)
    h, y = (_forward_by_kernel if sizes.by_kernel else _forward_in_turns)(sizes, given)
    y_TD = given.dispatch.of_tokens(y).sum(1, dtype=jnp.float32).astype(x_TD.dtype)
    return y_TD, (given, checkpoint_name(h, COSTLY))


def _backward(sizes: Blocking, saved: Any, d_y: jax.Array) -> tuple[Any, ...]:
    given, h = saved
    backward = _backward_by_kernel if sizes.by_kernel else _backward_in_turns
    d_x, d_weights, matrices = backward(sizes, given, h, d_y)
    d_x = given.dispatch.of_tokens(d_x).sum(1, dtype=jnp.float32).astype(given.x_TD.dtype)
    learners = given.learners()
    learned = [total.astype(x.dtype) for total, x in zip(matrices, learners, strict=False)]
    d_gate_up, d_down, *d_bias = learned or [None for _ in learners]
    return d_x, None, given.dispatch.of_tokens(d_weights), d_gate_up, d_down, None, *d_bias


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def through_experts(sizes: Blocking, *inputs: jax.Array) -> jax.Array:
    """Sum each token's experts' results, each times its weight.

    The inputs are x [T, D], the chosen experts and their weights [T, K], the matrices
    [experts, F, D] and [experts, D, I], the place in those of the first expert, and perhaps a bias
    [experts, F] for the gate and up projections. A token's choices must differ. One that is no
    expert here, because another device holds it, adds nothing.
    """
    return _forward(sizes, *inputs)[0]


through_experts.defvjp(_forward, _backward)
