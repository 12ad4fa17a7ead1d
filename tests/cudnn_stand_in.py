"""cuDNN's attention for CPUs, behind JAX's own primitives, so that all of our code runs as on GPUs.

It keeps the real call's quirks. Packed offsets count elements, and the longest tile is the second
axis. The log-sum-exp has a line for each tile, whatever the layout. Nothing outside the tiles is
written, which shows here as NaN. The causal mask is aligned at the top left. The backward pass
trusts the output and the log-sum-exp that it is given. Tiles that cuDNN could not take, being too
long, out of order or overlapping, turn the whole result to NaN.
"""

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as primitives
from jax.interpreters import mlir


class Side:
    def __init__(self, x, lengths, offsets):
        self.shape, (batch, size) = x.shape, x.shape[:2]
        self.length, width = lengths.ravel(), x.shape[2] * x.shape[3]
        assert lengths.dtype == jnp.int32 and x.shape[3] <= 256
        if offsets.ndim == 2:
            assert offsets.shape == (batch, len(self.length) // batch + 1) and offsets.shape[1] > 2
            edges = offsets.ravel()[: len(self.length) + 1]
        else:
            edges = jnp.arange(batch + 1) * size * width
        start, end = edges[:-1] // width, edges[1:] // width
        self.is_legal = jnp.all((self.length <= size) & (start + self.length <= end))
        self.is_legal &= jnp.all(edges % width == 0) & (end[-1] <= batch * size)
        self.inside = jnp.arange(size) < self.length[:, None]
        self.places = jnp.where(self.inside, start[:, None] + jnp.arange(size), batch * size)

    def read(self, x):
        flat = x.reshape(-1, *x.shape[2:]).astype(jnp.float32)
        return flat.at[self.places].get(mode="fill", fill_value=0)

    def write(self, tiles, dtype):
        flat = jnp.full(self.shape, jnp.nan).reshape(-1, *self.shape[2:])
        written = flat.at[self.places].set(tiles, mode="drop").reshape(self.shape)
        return jnp.where(self.is_legal, written, jnp.nan).astype(dtype)


def read(
    q, k, v, bias, q_lengths, k_lengths, q_offsets, k_offsets, *pages, scale, mask_type, **rest
):
    assert q.dtype == k.dtype == v.dtype and len(q) == len(k) and bias.size == 0
    assert primitives.has_padding(mask_type) and rest["sliding_window_length"] is None
    queries, keys = Side(q, q_lengths, q_offsets), Side(k, k_lengths, k_offsets)
    queries.is_legal = keys.is_legal = queries.is_legal & keys.is_legal
    repeats = q.shape[2] // k.shape[2]
    q, k, v = queries.read(q), *(keys.read(x).repeat(repeats, axis=2) for x in (k, v))
    visible = queries.inside[:, None, :, None] & keys.inside[:, None, None, :]
    if mask_type == primitives.MaskType.PADDING_CAUSAL:
        visible &= jnp.tri(q.shape[1], k.shape[1], dtype=bool)
    scores = jnp.where(visible, jnp.einsum("bqne,bkne->bnqk", q, k) * scale, -jnp.inf)
    return queries, keys, q, k, v, scores


def forward(*operands, is_training, **settings):
    assert is_training
    queries, _, _, _, v, scores = read(*operands, **settings)
    mixed = jnp.einsum("bnqk,bkne->bqne", jax.nn.softmax(scores), v)
    log_mass = jnp.where(queries.inside[:, None], jax.nn.logsumexp(scores, axis=-1), jnp.nan)
    return queries.write(mixed, operands[0].dtype), log_mass


def backward(*operands, **settings):
    *operands, log_mass, mixed, d_mixed = operands
    assert log_mass.dtype == jnp.float32 and mixed.dtype == d_mixed.dtype == operands[0].dtype
    queries, keys, q, k, v, scores = read(*operands, **settings)
    mixed, d_mixed = queries.read(mixed), queries.read(d_mixed)
    weights = jnp.exp(scores - log_mass[..., None])
    mean = jnp.einsum("bqne,bqne->bnq", mixed, d_mixed)[..., None]
    d_scores = weights * (jnp.einsum("bqne,bkne->bnqk", d_mixed, v) - mean) * settings["scale"]

    def over_group(x):
        return x.reshape(*x.shape[:2], keys.shape[2], -1, x.shape[3]).sum(axis=3)

    dtype = operands[0].dtype
    return (
        queries.write(jnp.einsum("bnqk,bkne->bqne", d_scores, k), dtype),
        keys.write(over_group(jnp.einsum("bnqk,bqne->bkne", d_scores, q)), dtype),
        keys.write(over_group(jnp.einsum("bnqk,bqne->bkne", weights, d_mixed)), dtype),
    )


def install(forward=forward, backward=backward):
    for primitive, function in (
        (primitives._dot_product_attention_fwd_p, forward),
        (primitives._dot_product_attention_bwd_p, backward),
    ):
        mlir.register_lowering(primitive, mlir.lower_fun(function), platform="cpu")
