"""Rotary position embeddings, with linear, llama3 and YaRN (arXiv 2309.00071) scaling."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from grpojax.errors import Refusal

Rotation = tuple[jax.Array, jax.Array]


@dataclass(frozen=True)
class Rope:
    """The angle per position of each pair of a head's features, and a factor on both."""

    frequencies: tuple[float, ...]
    amplitude: float

    def still(self) -> "Rope":
        """Give one of the same size that leaves everything as it is."""
        return Rope((0.0,) * len(self.frequencies), 1.0)


@dataclass(frozen=True)
class Ropes:
    """A model's distinct ropes, and the number among them of each attention layer's.

    With `sections`, positions have three axes. The pairs take time, row and column in turn, as
    far as the sections of the last two reach, and after that time.
    """

    kinds: tuple[Rope, ...]
    of_layers: tuple[int, ...]
    sections: tuple[int, ...] = ()

    @staticmethod
    def of(each: Sequence[Rope]) -> "Ropes":
        """Take one rope for each attention layer."""
        kinds = tuple(dict.fromkeys(each))
        return Ropes(kinds, tuple(map(kinds.index, each)))

    def rotation(self, positions: jax.Array, shifts: jax.Array | None = None) -> Rotation:
        """Give the cosines and sines of every kind: [..., kinds, pairs]. `shifts` are [..., 3]."""
        frequencies = np.array([rope.frequencies for rope in self.kinds], np.float32)
        amplitudes = np.array([[rope.amplitude] for rope in self.kinds], np.float32)
        by_pair = positions[..., None, None]
        if self.sections and shifts is not None:
            axes = [n % 3 if n < 3 * self.sections[n % 3] else 0 for n in range(len(frequencies.T))]
            by_pair += shifts[..., None, np.array(axes)]
        angles = by_pair * frequencies
        return jnp.cos(angles) * amplitudes, jnp.sin(angles) * amplitudes

    def pick(self, rotation: Rotation, kind: jax.Array) -> Rotation:
        """Keep one kind, whose axis then broadcasts over heads."""
        if len(self.kinds) == 1:
            return rotation
        cos, sin = (jax.lax.dynamic_slice_in_dim(x, kind, 1, axis=-2) for x in rotation)
        return cos, sin


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array, factor: float = 1) -> jax.Array:
    """Turn feature i of each head with feature i + pairs. Any beyond those stay. Scale them all."""
    if (turning := 2 * cos.shape[-1]) < x.shape[-1]:
        turned = rotate(x[..., :turning], cos, sin, factor)
        return jnp.concatenate([turned, x[..., turning:] * factor], axis=-1)
    # With the halves on an axis of their own this is elementwise, and needs no concatenation.
    halves = x.reshape(*x.shape[:-1], 2, -1)
    turned = halves * cos[..., None, :] + halves[..., ::-1, :] * jnp.stack([-sin, sin], -2)
    return (turned if factor == 1 else turned * factor).reshape(x.shape).astype(x.dtype)


def ropes_by_kind(
    config: Mapping[str, Any], kinds: Sequence[str], full_base: float, sliding_base: float
) -> Ropes:
    """Read a rope for each kind of layer. The older, flat settings are the full layers' alone."""
    given = config.get("rope_parameters") or {}
    if given.keys() - {"full_attention", "sliding_attention"}:
        raise Refusal("config.json: rope_parameters must have an entry for each kind of layer.")
    settings = {
        "full_attention": {
            "rope_theta": config.get("rope_theta", full_base),
            **(given.get("full_attention") or {}),
            **(config.get("rope_scaling") or {}),
        },
        "sliding_attention": {"rope_theta": sliding_base, **(given.get("sliding_attention") or {})},
    }
    return Ropes.of([read_rope({**config, "rope_scaling": settings[kind]}) for kind in kinds])


def rope_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give them under either of their names. Users add the older one, so that goes first."""
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def read_rope(config: Mapping[str, Any], may_be_partial: bool = False) -> Rope:
    """Read `rope_theta` with `rope_scaling`, or the newer `rope_parameters`."""
    rope = {key: value for key, value in rope_settings(config).items() if value is not None}
    share = rope.get("partial_rotary_factor", config.get("partial_rotary_factor") or 1)
    if (share != 1 and not may_be_partial) or any(isinstance(v, dict) for v in rope.values()):
        raise Refusal(
            "config.json: partial_rotary_factor and per-layer RoPE are not implemented for this "
            "model_type."
        )
    kind = rope.get("rope_type", rope.get("type", "default"))
    theta = rope.get("rope_theta") or config.get("rope_theta") or 10_000.0
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    size = int(size * share)
    length = rope.get("original_max_position_embeddings", config["max_position_embeddings"])
    frequencies = 1 / (theta ** (np.arange(0, size, 2) / size)).astype(np.float32)
    factor, amplitude = rope.get("factor", config["max_position_embeddings"] / length), 1.0

    # Every scaling blends each frequency with itself slowed by `factor`.
    slowed: Any
    if kind in ("default", "linear"):
        slowed = float(kind == "linear")
    elif kind == "llama3":
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        slowed = np.clip((high - length * frequencies / (2 * math.pi)) / (high - low), 0, 1)
    elif kind == "yarn":
        turns = rope.get("beta_fast", 32), rope.get("beta_slow", 1)
        first, last = (size / 2 * math.log(length / (2 * math.pi * n), theta) for n in turns)
        if rope.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, size - 1)
        slowed = np.clip((np.arange(size // 2) - first) / (last - first or 0.001), 0, 1)
        amplitude = rope.get("attention_factor", _yarn_amplitude(factor, rope))
    else:
        raise Refusal(f"config.json: the RoPE scaling {kind!r} is not implemented.")
    return Rope(tuple((frequencies * (1 - slowed + slowed / factor)).tolist()), amplitude)


def context_length(config: Mapping[str, Any]) -> int:
    """Count the positions. Users add YaRN to a config, and leave its stated number as it was."""
    stated = config["max_position_embeddings"]
    rope = rope_settings(config)
    rope = rope.get("full_attention") or rope
    if rope.get("rope_type", rope.get("type")) != "yarn" or not rope.get("factor"):
        return int(stated)
    return int(max(stated, rope["factor"] * (rope.get("original_max_position_embeddings") or 0)))


def _yarn_amplitude(factor: float, rope: Mapping[str, Any]) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return float((1 + rope["mscale"] * growth) / (1 + rope["mscale_all_dim"] * growth))
    return 1 + growth
