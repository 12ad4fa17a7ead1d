"""Log-probabilities of a micro-batch. Axes: K loops, R rows, T slots, D hidden, V vocabulary."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from grpojax.learner.packing import Microbatch
from grpojax.models.attention import packed_attention
from grpojax.models.decoder import Decoder, linear, scalar_head
from grpojax.models.fused_attention import Kernel, fused_attention
from grpojax.models.sharding import constrain
from grpojax.models.tensors import Architecture, Params


class Scores(NamedTuple):
    """What the model says of each slot. K is 1 unless every loop is scored."""

    logprobs_KRT: jax.Array
    entropy_RT: jax.Array
    values_RT: jax.Array | None
    gates_KRT: jax.Array | None


@dataclass(frozen=True)
class Scorer:
    """How a run turns parameters and a micro-batch into scores."""

    architecture: Architecture
    mesh: Mesh
    temperature: float = 1.0
    kernel: Kernel | None = None
    rematerialize: bool = False
    every_loop: bool = False
    entropy_gradient: bool = False

    def __call__(self, params: Params, batch: Microbatch) -> Scores:
        decoder = Decoder(self.architecture, params, self.mesh)
        hidden_KRTD, _ = decoder(
            batch.tokens, batch.who.position, partial(self._attend, batch), self.rematerialize
        )
        hidden_KRTD = hidden_KRTD if self.every_loop else hidden_KRTD[-1:]
        hidden_KRTD = jnp.take_along_axis(hidden_KRTD, batch.source[None, :, :, None], axis=2)
        hidden_KRTD = constrain(hidden_KRTD, self.mesh, "loops", "rows")
        slots = batch.used.sum(axis=1).max()
        logprobs, entropy = _head(self, hidden_KRTD, decoder.head_weight(), batch.target, slots)
        values = gates = None
        if "value_head.weight" in params:
            values = scalar_head(params, "value_head", hidden_KRTD[-1])
        if self.every_loop and self.architecture.spec.looped:
            gates = jax.nn.sigmoid(scalar_head(params, "early_exit_gate", hidden_KRTD))
        return Scores(logprobs, entropy[-1], values, gates)

    def _attend(self, batch: Microbatch, _: Any, window: Any, *qkv: jax.Array) -> Any:
        """Attend on each device's own row and heads."""
        attention: Any = packed_attention
        if self.kernel:
            attention = partial(fused_attention, spec=self.architecture.spec, kernel=self.kernel)

        def local(window: jax.Array, *rows: Any) -> jax.Array:
            return attention(*jax.tree.map(lambda x: x[0], rows), window)[None]

        heads = PartitionSpec("fsdp", None, "tensor")
        places = PartitionSpec(), heads, heads, heads, PartitionSpec("fsdp")
        split = jax.shard_map(
            local, mesh=self.mesh, in_specs=places, out_specs=heads, check_vma=False
        )
        return split(window, *qkv, batch.sequences if self.kernel else batch.who)


def chunk_size(tokens: int) -> int:
    """Give the slots for which logits exist at one time."""
    return min(512 if tokens >= 4096 else 256, tokens)


def _chunk(hidden_KRTD: jax.Array, n: jax.Array) -> tuple[Any, Any]:
    """Give the start of chunk n, and which of its slots are new: the last may overlap."""
    size = chunk_size(hidden_KRTD.shape[2])
    start = jnp.minimum(n * size, hidden_KRTD.shape[2] - size)
    return start, start + jnp.arange(size) >= n * size


def _logits(scorer: Scorer, hidden_KRCD: jax.Array, weight_VD: jax.Array) -> jax.Array:
    logits = linear(hidden_KRCD, weight_VD, jnp.float32) / scorer.temperature
    return constrain(logits, scorer.mesh, "loops", "rows", "slots", "vocabulary")


def _head_forward(
    scorer: Scorer, hidden: jax.Array, weight: jax.Array, targets: jax.Array, slots: jax.Array
) -> tuple[tuple[jax.Array, jax.Array], Any]:
    size = chunk_size(hidden.shape[2])

    def add(n: jax.Array, results: jax.Array) -> jax.Array:
        start, _ = _chunk(hidden, n)
        logits = _logits(scorer, jax.lax.dynamic_slice_in_dim(hidden, start, size, 2), weight)
        chosen = jax.lax.dynamic_slice_in_dim(targets, start, size, 1)[None, ..., None]
        peak = logits.max(-1, keepdims=True)
        odds = jnp.exp(logits - peak)
        log_mass = jnp.log(odds.sum(-1))
        logprobs = (jnp.take_along_axis(logits, chosen, -1) - peak)[..., 0] - log_mass
        log_mass += peak[..., 0]
        entropy = log_mass - jnp.vecdot(odds, logits, precision="highest") / odds.sum(-1)
        found = jnp.stack([logprobs, entropy, log_mass])
        return jax.lax.dynamic_update_slice_in_dim(results, found, start, 3)

    results = jax.lax.fori_loop(0, -(-slots // size), add, jnp.zeros((3, *hidden.shape[:3])))
    logprobs, entropy, log_mass = results
    return (logprobs, entropy), (hidden, weight, targets, slots, entropy, log_mass)


def _head_backward(scorer: Scorer, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    """∂log p(y)/∂z = onehot(y) − p, and ∂H/∂z = −p (log p + H), for logits z."""
    hidden, weight, targets, slots, entropy, log_mass = saved
    size = chunk_size(hidden.shape[2])
    product = partial(
        jnp.einsum,
        precision="highest" if weight.dtype == jnp.float32 else None,
        preferred_element_type=jnp.float32,
    )

    def add(n: jax.Array, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        start, is_new = _chunk(hidden, n)
        part = partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=size, axis=2)
        d_logprobs, d_entropy = (
            (part(d) * is_new / scorer.temperature)[..., None] for d in cotangents
        )
        log_p = _logits(scorer, part(hidden), weight) - part(log_mass)[..., None]
        is_target = part(targets[None])[..., None] == jnp.arange(len(weight))
        d_logits = d_logprobs * (is_target - jnp.exp(log_p))
        if scorer.entropy_gradient:
            d_logits -= d_entropy * jnp.exp(log_p) * (log_p + part(entropy)[..., None])
        d_logits = d_logits.astype(weight.dtype)
        d_part = part(sums[0]) + product("krcv,vd->krcd", d_logits, weight).astype(hidden.dtype)
        # One axis of slots spares a transposed copy. Rows lead in it, and so keep their sharding.
        flat = (x.swapaxes(0, 1).reshape(-1, x.shape[-1]) for x in (d_logits, part(hidden)))
        d_weight = sums[1] + product("tv,td->vd", *flat)
        d_weight = constrain(d_weight, scorer.mesh, "vocabulary", "hidden")
        return jax.lax.dynamic_update_slice_in_dim(sums[0], d_part, start, 2), d_weight

    zeros = jnp.zeros_like(hidden), jnp.zeros(weight.shape)
    d_hidden, d_weight = jax.lax.fori_loop(0, -(-slots // size), add, zeros)
    return d_hidden, d_weight.astype(weight.dtype), None, None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _head(
    scorer: Scorer, hidden: jax.Array, weight: jax.Array, targets: jax.Array, slots: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Give log-probabilities and entropies, [K, R, T], of the first `slots` slots, in chunks."""
    return _head_forward(scorer, hidden, weight, targets, slots)[0]


_head.defvjp(_head_forward, _head_backward)
