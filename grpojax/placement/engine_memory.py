"""The engine's part of the memory plan: its weights, and how many sequences its cache holds."""

import math
from dataclasses import dataclass, replace

from grpojax.config.schema import Config
from grpojax.config.sections import RolloutConfig
from grpojax.engines.jax.sizes import group_pages, page_size
from grpojax.learner.packing import round_up
from grpojax.models.tensors import Architecture
from grpojax.placement.gpus import GIB
from grpojax.placement.layouts import Placement
from grpojax.placement.tower import tower_bytes

_GPU_CACHE_SHARE = 0.2
_VLLM_WORKSPACE = 2 * GIB
_USEFUL_CACHE_TOKENS, _USEFUL_SEQUENCES = 2**16, 8
"""With less, vLLM decodes so little at once that offloading or tensor parallelism costs less."""
_USUAL_LENGTH = 0.2
"""The share of `max_new_tokens` that completions are taken to reach. A limit is for the tail."""
_FEWEST_RUNNING, _MOST_RUNNING = 256, 1024
"""vLLM's own bounds on its running sequences, on small GPUs and on large ones."""


def groups_in_a_round(config: Config) -> int:
    """Count those that the engine should hold at once.

    An episode keeps its cache while its tools run, so one that finds no room waits for those too.
    In slices, episodes are taken to last half of the rounds that they may.
    """
    rollout, algorithm = config.rollout, config.algorithm
    drawn = (algorithm.dynamic_sampling and algorithm.prompts_per_round) or rollout.prompts_per_step
    if not (config.environment.is_set and rollout.is_sliced):
        return drawn
    return drawn * max(rollout.rounds // 2, 2)


@dataclass(frozen=True)
class EngineMemory:
    """Either engine on a placement. `prompt_tokens` is the longest training prompt.

    The JAX engine's cache is for `round_groups`, as far as they fit.
    """

    rollout: RolloutConfig
    architecture: Architecture
    placement: Placement
    prompt_tokens: int
    round_groups: int

    @property
    def weight_bytes(self) -> int:
        """All the weights, unpacked, in the compute type."""
        dense = replace(self.architecture, quantized=False).tensors.values()
        return sum(math.prod(tensor.shape) for tensor in dense) * self.architecture.value_bytes

    def bytes(self, trained_bytes: int) -> int:
        """Estimate the least that it needs on a device.

        An inline engine shares the trainer's weights, but casts those that are trained.
        `trained_bytes` is a device's part of those, in float32.
        """
        if self.placement.layout == "inline":
            cast = trained_bytes // 2 if self.architecture.dtype == "bfloat16" else 0
            return cast + self._jax_cache() + self._tower_bytes
        if self.placement.engine == "vllm":
            return self._vllm_bytes(self._longest)
        return self.weight_bytes // self.rollout.width + self._jax_cache() + self._tower_bytes

    def cached_groups(self, groups: int, size: int, new_tokens: int, prompt_tokens: int) -> int:
        """Give how many of `groups` the JAX engine has room for at their full length."""
        placement = self.placement
        gpus = placement.replicas[0] if placement.replicas else placement.trainer
        room = gpus[0].bytes * _GPU_CACHE_SHARE if gpus else placement.cache_bytes
        groups = math.ceil(groups / max(len(placement.replicas), 1))
        each_device = max(int(room // self._group_bytes(size, new_tokens, prompt_tokens)), 1)
        turns = math.ceil(groups / (each_device * self._lanes))
        return round_up(math.ceil(groups / turns), self._lanes)

    def cached_sequences(self) -> int | None:
        """Count the longest sequences that a replica's cache holds at once, if that is known."""
        rollout = self.rollout
        if self.placement.engine == "jax":
            return self.cached_groups(self.round_groups, *self._shape) * rollout.group_size
        if not (self.placement.trainer and self.placement.engine == "vllm"):
            return None
        return max(int(self.vllm_cache_bytes() // self._cache_share(self._longest)), 0)

    def wanted_sequences(self) -> int:
        """Count those that keep a vLLM replica busy, or that it gets in a step if fewer."""
        given = self._groups * self.rollout.group_size
        return min(given, max(math.ceil(_USEFUL_CACHE_TOKENS / self._longest), _USEFUL_SEQUENCES))

    def is_short_of_cache(self) -> bool:
        """Tell whether vLLM on GPUs would decode fewer sequences at once than it should."""
        held = self.cached_sequences() if self.placement.engine == "vllm" else None
        return held is not None and held < self.wanted_sequences()

    def cached_share_of_a_step(self) -> float:
        """Give how much of a step's batch, at its usual length, vLLM's caches hold at once."""
        size, tokens = self.rollout.group_size, int(_USUAL_LENGTH * self.rollout.max_new_tokens)
        group = self._cache_share(self.prompt_tokens) + size * self._cache_share(tokens)
        return self.vllm_cache_bytes() * self._replicas / (self.rollout.prompts_per_step * group)

    def running_sequences(self) -> int:
        """Give vLLM's `max_num_seqs`: what a replica gets in a round, if its cache can hold that.

        The fewest leave room for validation, whose batch may be far larger than a step's.
        """
        given = self._groups * self.rollout.group_size * self.rollout.rounds
        most = min(max(given, _FEWEST_RUNNING), _MOST_RUNNING)
        if blocks := self.recurrent_blocks():
            # Even the shortest sequence takes a block for each stack of layers.
            return min(most, max(blocks // len(self.architecture.spec.stacks), 1))
        return most

    def recurrent_blocks(self) -> int | None:
        """Count the blocks of a recurrent model's cache on GPUs. vLLM wants one for each sequence.

        A block holds the states of as many layers as attend: 8 × 2.1 MiB in Qwen3.5-9B.
        """
        spec = self.architecture.spec
        if not (spec.delta_net and self.placement.trainer and self.placement.engine == "vllm"):
            return None
        block = self._state_bytes / (len(spec.stacks) - 1) / self.rollout.width
        return int(self.vllm_cache_bytes() // block)

    def vllm_cache_bytes(self) -> float:
        """Give what vLLM has left for its cache on each of its GPUs."""
        room = self.placement.replicas[0][0].bytes * self.placement.engine_share
        return room - self._vllm_bytes(0)

    @property
    def _replicas(self) -> int:
        return len(self.placement.replicas) * self.placement.hosts

    @property
    def _groups(self) -> int:
        """Those that a replica gets in a step."""
        return math.ceil(self.rollout.prompts_per_step / self._replicas)

    @property
    def _longest(self) -> int:
        return self.prompt_tokens + self.rollout.max_new_tokens

    @property
    def _shape(self) -> tuple[int, int, int]:
        """A training group, as `cached_groups` takes it."""
        return self.rollout.group_size, self.rollout.max_new_tokens, self.prompt_tokens

    @property
    def _lanes(self) -> int:
        """The devices among which the JAX engine shares its groups."""
        return 1 if self.placement.replicas else self.placement.rows * self.placement.mesh.context

    @property
    def _token_bytes(self) -> int:
        """One token's keys and values in all layers."""
        spec = self.architecture.spec
        value_bytes = 4 if self.architecture.numerics.carried == "float32" else 2
        if self.rollout.kv_cache == "fp8":
            value_bytes = 1
        if spec.latent and self.placement.engine == "vllm":
            return value_bytes * spec.layers * spec.latent.sizes()["latent"]
        return 2 * value_bytes * sum(map(math.prod, spec.cached_layers().elements()))

    @property
    def _state_bytes(self) -> int:
        """What one sequence's recurrent layers keep."""
        spec = self.architecture.spec
        if not (delta := spec.delta_net):
            return 0
        sizes = delta.sizes()
        values = sizes["delta_values"] * delta.key_size + sizes["delta_channels"] * delta.taps
        return 4 * values * spec.recurrent_layers

    @property
    def _tower_bytes(self) -> int:
        return tower_bytes(self.architecture, self._longest)

    def _vllm_bytes(self, cached_tokens: int) -> int:
        weights = self.weight_bytes // self.rollout.width
        return weights + self._cache_share(cached_tokens) + _VLLM_WORKSPACE + self._tower_bytes

    def _cache_share(self, tokens: int) -> int:
        """Give one GPU's part. With more GPUs than key-value heads, vLLM repeats the heads.

        Latent attention's cache is as one head.
        """
        spec = self.architecture.spec
        split = min(self.rollout.width, 1 if spec.latent else spec.kv_heads)
        return (tokens * self._token_bytes + self._state_bytes) // split if tokens else 0

    def _jax_cache(self) -> int:
        groups = self.cached_groups(self.round_groups, *self._shape) // self._lanes
        return groups * self._group_bytes(*self._shape)

    def _group_bytes(self, size: int, new_tokens: int, prompt_tokens: int) -> int:
        page = page_size(new_tokens, self.architecture.numerics.on_cpus)
        tokens = page * group_pages(page, size, new_tokens, prompt_tokens)
        cache = tokens * self._token_bytes + (size + 1) * self._state_bytes
        logits = 4 * 4 * size * self.architecture.spec.vocabulary
        is_inline = self.placement.layout == "inline"
        return (cache + logits) // (self.placement.mesh.tensor if is_inline else self.rollout.width)
