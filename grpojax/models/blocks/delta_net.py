"""Gated DeltaNet (arXiv 2412.06464): a state of fixed size in place of attention's cache."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from grpojax.models.blocks.block import Context, Linear, Modules, Norm, Parts, Values


@dataclass(frozen=True)
class DeltaNet:
    """Each of `value_heads` keeps `key_size` × `value_size`. The convolution has `taps` inputs."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    def sizes(self) -> dict[str, int]:
        """Give the lengths of its own logical axes."""
        values = self.value_heads * self.value_size
        return {
            "delta_channels": 2 * self.key_heads * self.key_size + values,
            "delta_values": values,
            "delta_heads": self.value_heads,
            "delta_value_size": self.value_size,
            "taps": self.taps,
        }

    def parts(self) -> Parts:
        """Declare the parts."""
        return {
            "input_layernorm": Norm(),
            "linear_attn.in_proj_qkv": Linear("delta_channels", "hidden"),
            "linear_attn.in_proj_z": Linear("delta_values", "hidden"),
            "linear_attn.in_proj_b": Linear("delta_heads", "hidden"),
            "linear_attn.in_proj_a": Linear("delta_heads", "hidden"),
            "linear_attn.conv1d.weight": Values(("delta_channels", "taps")),
            "linear_attn.dt_bias": Values(("delta_heads",)),
            "linear_attn.A_log": Values(("delta_heads",)),
            "linear_attn.norm": Norm("delta_value_size", plain=True),
            "linear_attn.out_proj": Linear("hidden", "delta_values"),
        }

    def __call__(self, modules: Modules, h_RTD: jax.Array, context: Context) -> jax.Array:
        own = {name.removeprefix("linear_attn."): module for name, module in modules.items()}
        x = own["input_layernorm"](h_RTD)
        tokens, keys = h_RTD.shape[:2], self.key_heads * self.key_size
        mixed = jax.nn.silu(context.convolve(own["in_proj_qkv"](x), own["conv1d.weight"]()))
        q, k, v = jnp.split(mixed, [keys, 2 * keys], axis=-1)

        def unit(array: jax.Array) -> jax.Array:
            heads = array.reshape(*tokens, self.key_heads, -1).astype(jnp.float32)
            heads *= jax.lax.rsqrt((heads**2).sum(-1, keepdims=True) + 1e-6)
            return heads.repeat(self.value_heads // self.key_heads, axis=2)

        rate, step = (own[name](x).astype(jnp.float32) for name in ("in_proj_b", "in_proj_a"))
        y = context.remember(
            unit(q) * self.key_size**-0.5,
            unit(k),
            v.reshape(*tokens, self.value_heads, -1),
            -jnp.exp(own["A_log"]()) * jax.nn.softplus(step + own["dt_bias"]()),
            jax.nn.sigmoid(rate),
        )
        y = own["norm"](y.astype(x.dtype)).reshape(*tokens, -1)
        return own["out_proj"](y * jax.nn.silu(own["in_proj_z"](x)))
