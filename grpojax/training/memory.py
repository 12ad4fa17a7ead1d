"""The memory plan: bytes per device from shapes alone, and the settings that `auto` chooses."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from grpojax.config.schema import Config
from grpojax.learner.head import chunk_size
from grpojax.learner.packing import Shapes, round_up
from grpojax.models.sharding import partition
from grpojax.models.tensors import Architecture, Tensor
from grpojax.placement.gpus import GIB
from grpojax.placement.layouts import Placement
from grpojax.rollout.cache import BLOCK

_GPU_ROW_TOKENS = 16_384
_CPU_ROW_TOKENS = 1536
_CPU_ACTIVATION_BYTES = 2 * GIB
_GPU_CACHE_SHARE = 0.2
_VLLM_WORKSPACE = 2 * GIB


@dataclass(frozen=True)
class Memory:
    """Bytes on each trainer device, on each engine device, and on the host."""

    weights: int
    optimizer: int
    gradients: int
    activations: int
    engine: int
    host: int

    @property
    def trainer(self) -> int:
        """The peak of an update."""
        return self.weights + self.optimizer + self.gradients + self.activations


@dataclass(frozen=True)
class Budget:
    """A model and a workload on a placement. `prompt_tokens` is the longest training prompt."""

    config: Config
    architecture: Architecture
    placement: Placement
    prompt_tokens: int
    trains: bool = True

    @property
    def longest(self) -> int:
        """The tokens of the longest sequence."""
        return self.prompt_tokens + self.config.rollout.max_new_tokens

    def choose(self) -> tuple[int, bool]:
        """Give the row size and whether to rematerialize: as set, else the fastest that fits."""
        options = list(self._options())
        return next((option for option in options if self._has_room(*option)), options[-1])

    def fits(self) -> bool:
        """Tell whether the run fits its GPUs. A CPU run is never refused: hosts can swap."""
        return not self.shortfall()

    def shortfall(self) -> str:
        """Say what does not fit, if anything."""
        if not self.placement.trainer:
            return ""
        memory = self.memory(*self.choose())
        demands = [("trainer", self._trainer_peak(memory), self._trainer_room())]
        for gpu in (gpu for replica in self.placement.replicas for gpu in replica):
            demands.append(("engine", memory.engine, gpu.bytes * self.placement.engine_share))
        for who, need, room in demands:
            if need > room:
                return f"The {who} needs {need / GIB:.1f} GB on each GPU, and has {room / GIB:.1f}."
        return ""

    def memory(self, tokens: int, rematerialize: bool) -> Memory:
        """Estimate for rows of `tokens`."""
        config, placement = self.config, self.placement
        tensors = self.architecture.tensors().values()
        trained = sum(self._shard(tensor) for tensor in tensors if tensor.trainable)
        in_compute_type = trained * self._width // 4
        weights = sum(map(self._shard, tensors)) + in_compute_type * bool(config.algorithm.kl_coef)

        policy, split = self._policy_bytes, config.rollout.tensor_parallel
        if placement.layout == "inline":
            engine = in_compute_type * (self._width < 4) + self._jax_cache()
        elif placement.engine == "vllm":
            engine = (policy + self.longest * self._cache_per_token()) // split + _VLLM_WORKSPACE
        else:
            engine = policy // split + self._jax_cache()

        # The host holds a checkpoint being saved, any state that is parked, and the segment.
        held = 3 * trained * (1 + (config.train.passes * config.train.minibatches > 1))
        held += (weights + 2 * trained) * config.rollout.offload
        local = len(placement.trainer) or placement.fsdp * placement.tensor
        host = local * held + policy * (placement.layout != "inline")
        activations = self._activations(tokens, rematerialize)
        return Memory(weights, 2 * trained, trained, activations, engine, host)

    def wave(self, groups: int, size: int, new_tokens: int, prompt_tokens: int) -> int:
        """Give how many of `groups` the JAX engine decodes at once, in waves of even size."""
        placement = self.placement
        gpus = placement.replicas[0] if placement.replicas else placement.trainer
        room = gpus[0].bytes * _GPU_CACHE_SHARE if gpus else placement.cache_bytes
        groups = math.ceil(groups / max(len(placement.replicas), 1))
        each_device = max(int(room // self._group_bytes(size, new_tokens, prompt_tokens)), 1)
        waves = math.ceil(groups / (each_device * self._wave_devices))
        return round_up(math.ceil(groups / waves), self._wave_devices)

    def unstacks(self) -> bool:
        """Tell whether a second copy of the JAX engine's weights takes at most half its spare room.

        The copy only makes decoding faster, so no run is refused for it.
        """
        placement, memory = self.placement, self.memory(self.longest, rematerialize=True)
        if not placement.trainer:
            return self._policy_bytes <= placement.cache_bytes
        if placement.layout == "inline":
            spare = self._trainer_room() - memory.weights - memory.optimizer - memory.engine
        else:
            spare = placement.replicas[0][0].bytes * placement.engine_share - memory.engine
        return self._policy_bytes <= spare / 2

    @property
    def _policy_bytes(self) -> int:
        """All the weights, unpacked, in the compute type."""
        dense = replace(self.architecture, quantized=False).tensors().values()
        return sum(math.prod(tensor.shape) for tensor in dense) * self._width

    @property
    def _width(self) -> int:
        return 4 if self.architecture.dtype == "float32" else 2

    @property
    def _wave_devices(self) -> int:
        """The devices among which a wave's groups are shared."""
        return 1 if self.placement.replicas else self.placement.fsdp

    def _shard(self, tensor: Tensor) -> int:
        sizes = {"fsdp": self.placement.fsdp, "tensor": self.placement.tensor}
        axes = filter(None, partition(tensor.axes, tensor.shape, sizes))
        return tensor.nbytes // math.prod(sizes[axis] for axis in axes)

    def _cache_per_token(self) -> int:
        spec, width = self.architecture.spec, 4 if self.architecture.carried == "float32" else 2
        return 2 * spec.loops * spec.layers * spec.kv_heads * spec.head_size * width

    def _group_bytes(self, size: int, new_tokens: int, prompt_tokens: int) -> int:
        own = round_up(new_tokens, min(BLOCK, new_tokens))
        cache = (round_up(prompt_tokens, BLOCK) + size * own) * self._cache_per_token()
        logits = 4 * 4 * size * self.architecture.spec.vocabulary
        is_inline = self.placement.layout == "inline"
        split = self.placement.tensor if is_inline else self.config.rollout.tensor_parallel
        return (cache + logits) // split

    def _jax_cache(self) -> int:
        rollout = self.config.rollout
        shape = rollout.group_size, rollout.max_new_tokens, self.prompt_tokens
        groups = self.wave(rollout.prompts_per_step, *shape) // self._wave_devices
        return groups * self._group_bytes(*shape)

    def _activations(self, tokens: int, rematerialize: bool) -> int:
        """Add up what every layer saves, and what one layer and the head need while they run."""
        spec, width, split = self.architecture.spec, self._width, self.placement.tensor
        attention = (2 * spec.heads + 2 * spec.kv_heads) * spec.head_size // split
        mlp, vocabulary = spec.mlp // split, spec.vocabulary // split
        products = attention + 2 * mlp + spec.hidden * (1 + spec.looped)
        saved = tokens * spec.loops * spec.layers * (spec.hidden + products * (not rematerialize))

        # Gathered weights have the compute type; their gradients, before scattering, are float32.
        gradient = 0 if self.architecture.lora else 4
        layer = tokens * (4 * mlp + 4 * attention + 6 * spec.hidden) * width
        layer += spec.hidden * (attention + 3 * mlp) * (width + gradient)
        if self.placement.trainer and width == 2:
            layer += 2 * 4 * tokens * attention * width  # Spread out for the fused kernel.
        scored_loops = spec.loops if self.config.algorithm.objective == "rltt" else 1
        head = 2 * 4 * scored_loops * chunk_size(tokens) * vocabulary
        head += vocabulary * spec.hidden * (width + 2 * gradient)
        return saved * width + layer + head

    def _options(self) -> Iterator[tuple[int, bool]]:
        """Yield (row size, rematerialize) from the fastest to the smallest."""
        chosen = self.config.train.rematerialize
        for rematerialize in (False, True) if chosen == "auto" else (chosen,):
            for size in self._row_sizes():
                yield Shapes.of(1, size, self.longest).sizes[-1], rematerialize

    def _row_sizes(self) -> list[int]:
        train, rollout = self.config.train, self.config.rollout
        if train.microbatch_tokens != "auto":
            return [train.microbatch_tokens]
        group = self.prompt_tokens + rollout.group_size * rollout.max_new_tokens
        share = group * rollout.prompts_per_step // (self.placement.fsdp * train.minibatches)
        # A split group repeats its prompt, so rows hold whole groups unless they are far longer.
        whole_groups = _CPU_ROW_TOKENS // group * group
        on_cpus = whole_groups or max(_CPU_ROW_TOKENS, min(group, 3 * self.prompt_tokens))
        sizes = [min(share, _GPU_ROW_TOKENS if self.placement.trainer else on_cpus)]
        while sizes[-1] > self.longest:
            sizes.append(sizes[-1] // 2)
        return sizes

    def _has_room(self, tokens: int, rematerialize: bool) -> bool:
        memory = self.memory(tokens, rematerialize)
        if not self.placement.trainer:
            return memory.activations <= _CPU_ACTIVATION_BYTES
        return self._trainer_peak(memory) <= self._trainer_room()

    def _trainer_peak(self, memory: Memory) -> int:
        sampling = memory.weights + memory.engine * (self.placement.layout == "inline")
        return max(memory.trainer, sampling + memory.optimizer) if self.trains else sampling

    def _trainer_room(self) -> float:
        return min(gpu.bytes for gpu in self.placement.trainer) * self.placement.trainer_share
