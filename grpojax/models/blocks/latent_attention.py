"""Multi-head latent attention (arXiv 2405.04434, section 2.1)."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from grpojax.models.blocks.attention import Attention
from grpojax.models.blocks.block import Context, Linear, Modules, Norm, Parts
from grpojax.models.ops.rope import rotate

_EPSILON = 1e-6
"""That of the latent vectors' norms in transformers, whatever the config says."""


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """Keys and values pass through `kv_rank` features, and queries through any `query_rank`.

    The last `rotary` features of a query or a key turn with its position, and all heads' keys have
    the same ones. Values are padded to `head_size`, as cuDNN's packed form has one set of offsets
    for keys and values.
    """

    heads: int
    query_rank: int | None
    kv_rank: int
    rotary: int
    value_size: int
    interleaved: bool

    def sizes(self) -> dict[str, int]:
        """Give the lengths of its own logical axes."""
        return {
            "query_rank": self.query_rank or 0,
            "kv_rank": self.kv_rank,
            "latent": self.kv_rank + self.rotary,
            "latent_heads": self.heads * (self.head_size - self.rotary + self.value_size),
            "value_heads": self.heads * self.value_size,
        }

    def parts(self) -> Parts:
        """Declare the parts."""
        queries: Parts = {"self_attn.q_proj": Linear("heads", "hidden")}
        if self.query_rank:
            queries = {
                "self_attn.q_a_proj": Linear("query_rank", "hidden", self.qkv_bias),
                "self_attn.q_a_layernorm": Norm("query_rank", epsilon=_EPSILON),
                "self_attn.q_b_proj": Linear("heads", "query_rank"),
            }
        return {
            **self.norms.parts(),
            **queries,
            "self_attn.kv_a_proj_with_mqa": Linear("latent", "hidden", self.qkv_bias),
            "self_attn.kv_a_layernorm": Norm("kv_rank", epsilon=_EPSILON),
            "self_attn.kv_b_proj": Linear("latent_heads", "kv_rank"),
            "self_attn.o_proj": Linear("hidden", "value_heads", self.output_bias),
        }

    def _attended(self, own: Modules, context: Context, x: jax.Array) -> jax.Array:
        by_head, still = (*x.shape[:2], self.heads, -1), self.head_size - self.rotary
        if self.query_rank:
            q = own["q_b_proj"](own["q_a_layernorm"](own["q_a_proj"](x)))
        else:
            q = own["q_proj"](x)
        q_still, q_rotary = jnp.split(q.reshape(by_head), [still], axis=-1)
        latent, k_rotary = jnp.split(own["kv_a_proj_with_mqa"](x), [self.kv_rank], axis=-1)
        kv = own["kv_b_proj"](own["kv_a_layernorm"](latent)).reshape(by_head)
        k_still, v = jnp.split(kv, [still], axis=-1)

        def turned(rotary: jax.Array) -> jax.Array:
            if self.interleaved:  # No score changes if queries and keys are reordered alike.
                rotary = rotary.reshape(*rotary.shape[:-1], -1, 2).mT.reshape(rotary.shape)
            return jnp.broadcast_to(rotate(rotary, *context.rotation), q_rotary.shape)

        mixed = context.attend(
            jnp.concatenate([q_still, turned(q_rotary)], axis=-1) * self._factor,
            jnp.concatenate([k_still, turned(k_rotary[:, :, None])], axis=-1),
            jnp.pad(v, [(0, 0), (0, 0), (0, 0), (0, self.head_size - self.value_size)]),
        )
        return own["o_proj"](mixed[..., : self.value_size].reshape(*x.shape[:2], -1))
