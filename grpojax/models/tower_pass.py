"""The vision tower's forward pass, on one image for each device along the mesh's rows.

Axes: R rows, P patches, W the tower's features, H heads, E a head's features, T tokens, K mergers,
D the text model's features.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from grpojax.models.ops.attention import scores_of
from grpojax.models.ops.products import linear
from grpojax.models.ops.rope import Rotation, rotate
from grpojax.models.sharding import constrain
from grpojax.models.tensors import Architecture, Params
from grpojax.models.tower import ACTIVATIONS, Merger, Patches

QUERIES = 256
"""Attention's scores exist for at most so many patches at a time."""


class TowerPass:
    """Patches to the text model's features. The backward pass computes each layer again."""

    def __init__(self, architecture: Architecture, mesh: Mesh) -> None:
        assert architecture.spec.tower
        self._tower, self._mesh = architecture.spec.tower, mesh
        self._numerics = architecture.numerics

    def __call__(self, params: Params, patches: Patches) -> jax.Array:
        """Give [R, T, K, D]."""
        tower, names = self._tower, self._tower.names
        h_RPW = self._linear(params, names.patches, patches.pixels_PV)
        h_RPW += self._learned_positions(params, patches.in_table_P2)
        is_patch_RP = jnp.arange(h_RPW.shape[1]) < patches.count[:, None]
        rotation = self._rotation(patches.in_image_P2)
        stacks = {name: params[f"{names.layers}.{name}"] for name, _ in tower.layer_shapes()}

        @partial(jax.checkpoint, prevent_cse=False)
        def run_layer(h_RPW: jax.Array, layer: Params) -> tuple[jax.Array, None]:
            x = self._norm(layer, names.attention_norm, h_RPW)
            h_RPW += self._attention(layer, x, is_patch_RP, rotation)
            x = self._linear(layer, names.up, self._norm(layer, names.mlp_norm, h_RPW))
            return h_RPW + self._linear(layer, names.down, ACTIVATIONS[tower.activation](x)), None

        after, done = {}, 0
        for end in sorted({merger.layers for merger in tower.mergers}):
            layers = {name: stack[done:end] for name, stack in stacks.items()}
            h_RPW, _ = jax.lax.scan(run_layer, h_RPW, layers)
            after[end], done = h_RPW, end
        return jnp.stack([self._merged(params, m, after[m.layers]) for m in tower.mergers], 2)

    def _weight(self, params: Params, name: str) -> jax.Array:
        return constrain(params[name].astype(self._numerics.dtype), self._mesh)

    def _linear(self, params: Params, name: str, x_RPI: jax.Array) -> jax.Array:
        x = x_RPI.reshape(-1, x_RPI.shape[-1]).astype(self._numerics.carried)
        y = linear(x, self._weight(params, f"{name}.weight"))
        if f"{name}.bias" in params:
            y += self._weight(params, f"{name}.bias")
        return constrain(y.reshape(*x_RPI.shape[:2], -1), self._mesh, "rows")

    def _norm(self, params: Params, name: str, x: jax.Array) -> jax.Array:
        centred = x - x.mean(-1, jnp.float32, keepdims=True)
        y = centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + self._tower.epsilon)
        y = y * self._weight(params, f"{name}.weight") + self._weight(params, f"{name}.bias")
        return y.astype(x.dtype)

    def _learned_positions(self, params: Params, in_table_RP2: jax.Array) -> jax.Array:
        """Interpolate in the table by a product, whose gradient needs no scatter."""
        near = jnp.maximum(1 - jnp.abs(in_table_RP2[..., None] - np.arange(self._tower.side)), 0)
        shares = (near[:, :, 0, :, None] * near[:, :, 1, None, :]).reshape(*near.shape[:2], -1)
        table = self._weight(params, f"{self._tower.names.table}.weight").astype(jnp.float32)
        return linear(shares, table.T).astype(self._numerics.carried)

    def _rotation(self, in_image_RP2: jax.Array) -> Rotation | None:
        """Half of a head's pairs turn with the row, and half with the column."""
        if not (base := self._tower.rope_base):
            return None
        half = self._tower.width // self._tower.heads // 2
        frequencies = 1 / (base ** (np.arange(0, half, 2) / half)).astype(np.float32)
        angles = (in_image_RP2[..., None] * frequencies).reshape(*in_image_RP2.shape[:2], 1, -1)
        return jnp.cos(angles), jnp.sin(angles)

    def _attention(
        self, layer: Params, x_RPW: jax.Array, is_patch_RP: jax.Array, rotation: Rotation | None
    ) -> jax.Array:
        names, (rows, size, _) = self._tower.names, x_RPW.shape
        qkv = jnp.concatenate([self._linear(layer, name, x_RPW) for name in names.qkv], -1)
        q, k, v = jnp.unstack(qkv.reshape(rows, size, 3, self._tower.heads, -1), axis=2)
        if rotation:
            q, k = rotate(q, *rotation), rotate(k, *rotation)
        k_RHPE, v_RHEP = k.transpose(0, 2, 1, 3), v.transpose(0, 2, 3, 1)

        @jax.checkpoint
        def attend(q_RHQE: jax.Array) -> jax.Array:
            scores = scores_of(q_RHQE, k_RHPE, is_patch_RP[:, None, None])
            weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
            mixed = jax.vmap(jax.vmap(linear))(weights.astype(v.dtype), v_RHEP)
            return (mixed / weights.sum(-1, keepdims=True)).astype(v.dtype)

        block = next(n for n in range(QUERIES, 0, -1) if size % n == 0)
        blocks = q.reshape(rows, -1, block, *q.shape[2:]).transpose(1, 0, 3, 2, 4)
        mixed = jax.lax.map(attend, blocks).transpose(1, 0, 3, 2, 4)
        return self._linear(layer, names.output, mixed.reshape(x_RPW.shape))

    def _merged(self, params: Params, merger: Merger, h_RPW: jax.Array) -> jax.Array:
        by_token = len(h_RPW), -1, self._tower.width * self._tower.merge**2
        x = h_RPW.reshape(by_token) if merger.norms_whole_token else h_RPW
        x = self._norm(params, merger.norm, x).reshape(by_token)
        for name in merger.maps[:-1]:
            x = ACTIVATIONS["gelu"](self._linear(params, name, x))
        return self._linear(params, merger.maps[-1], x)
