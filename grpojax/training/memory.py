"""The memory plan: bytes per device from shapes alone, and the settings that `auto` chooses."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from grpojax.config.schema import Config
from grpojax.learner.logprobs import chunk_size
from grpojax.learner.packing import Shapes, round_up
from grpojax.models.sharding import partition
from grpojax.models.tensors import Architecture, Tensor
from grpojax.placement.gpus import GIB
from grpojax.placement.layouts import Placement
from grpojax.rollout.decoding import BLOCK

_GPU_ROW_TOKENS = 16_384
_CPU_ROW_TOKENS = 1024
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
        placement, memory = self.placement, self.memory(*self.choose())
        if not placement.trainer:
            return ""
        if (need := self._trainer_peak(memory)) > (room := self._trainer_room()):
            return f"The trainer needs {need / GIB:.1f} GB on each GPU, and has {room / GIB:.1f}."
        rooms = [
            gpu.bytes * placement.engine_share for replica in placement.replicas for gpu in replica
        ]
        if rooms and memory.engine > min(rooms):
            need, room = memory.engine, min(rooms)
            return f"The engine needs {need / GIB:.1f} GB on each GPU, and has {room / GIB:.1f}."
        return ""

    def memory(self, tokens: int, rematerialize: bool) -> Memory:
        """Estimate for rows of `tokens`."""
        config, placement, tensors = (
            self.config,
            self.placement,
            self.architecture.tensors().values(),
        )
        trained = sum(self._shard(tensor) for tensor in tensors if tensor.trainable)
        reference = trained * self._width // 4 if config.algorithm.kl_coef else 0
        weights = sum(map(self._shard, tensors)) + reference
        policy = self._policy_bytes()
        if placement.layout == "inline":
            cast = trained * self._width // 4 if self._width < 4 else 0
            engine = cast + self._cache(
                config.rollout.group_size, self.longest - self.prompt_tokens, self.prompt_tokens
            )
        elif placement.engine == "vllm":
            engine = (
                policy + self.longest * self._cache_per_token()
            ) // config.rollout.tensor_parallel + _VLLM_WORKSPACE
        else:
            engine = policy // config.rollout.tensor_parallel + self._cache(
                config.rollout.group_size, self.longest - self.prompt_tokens, self.prompt_tokens
            )
        # The host holds a checkpoint being saved, the segment, and any state that is parked.
        local = len(placement.trainer) or placement.fsdp * placement.tensor
        parked = 3 * trained * (config.train.passes * config.train.minibatches > 1)
        parked += (weights + 2 * trained) * config.rollout.offload
        host = local * (3 * trained + parked) + policy * (placement.layout != "inline")
        return Memory(
            weights,
            2 * trained,
            2 * trained,
            self._activations(tokens, rematerialize),
            engine,
            host,
        )

    def wave(self, groups: int, size: int, new_tokens: int, prompt_tokens: int) -> int:
        """Give how many of `groups` the JAX engine decodes at once, in waves of even size."""
        placement = self.placement
        gpus = placement.replicas[0] if placement.replicas else placement.trainer
        room = gpus[0].bytes * _GPU_CACHE_SHARE if gpus else placement.cache_bytes
        devices = 1 if placement.replicas else placement.fsdp
        groups = math.ceil(groups / max(len(placement.replicas), 1))
        most = max(int(room // self._group_bytes(size, new_tokens, prompt_tokens)), 1) * devices
        return round_up(math.ceil(groups / math.ceil(groups / most)), devices)

    @property
    def _width(self) -> int:
        return 4 if self.architecture.dtype == "float32" else 2

    def _shard(self, tensor: Tensor) -> int:
        sizes = {"fsdp": self.placement.fsdp, "tensor": self.placement.tensor}
        return tensor.nbytes // math.prod(
            sizes[axis] for axis in partition(tensor.axes, tensor.shape, sizes) if axis
        )

    def _policy_bytes(self) -> int:
        dense = replace(self.architecture, quantized=False).tensors().values()
        return sum(math.prod(tensor.shape) for tensor in dense) * self._width

    def _cache_per_token(self) -> int:
        spec = self.architecture.spec
        return 2 * spec.loops * spec.layers * spec.kv_heads * spec.head_size * self._width

    def _group_bytes(self, size: int, new_tokens: int, prompt_tokens: int) -> int:
        tokens = round_up(prompt_tokens, BLOCK) + size * round_up(
            new_tokens, min(BLOCK, new_tokens)
        )
        split = (
            self.config.rollout.tensor_parallel
            if self.placement.replicas
            else self.placement.tensor
        )
        return (
            tokens * self._cache_per_token() + 16 * size * self.architecture.spec.vocabulary
        ) // split

    def _cache(self, *shape: int) -> int:
        groups = self.wave(self.config.rollout.prompts_per_step, *shape)
        return (
            groups
            // (1 if self.placement.replicas else self.placement.fsdp)
            * self._group_bytes(*shape)
        )

    def _activations(self, tokens: int, rematerialize: bool) -> int:
        spec, width, split = self.architecture.spec, self._width, self.placement.tensor
        attention = (2 * spec.heads + 2 * spec.kv_heads) * spec.head_size // split
        mlp, vocabulary = spec.mlp // split, spec.vocabulary // split
        saved = spec.hidden + (
            0 if rematerialize else attention + 2 * mlp + spec.hidden * (1 + spec.looped)
        )
        one_layer = tokens * (4 * mlp + 4 * attention + 6 * spec.hidden) * width
        one_layer += spec.hidden * (attention + 3 * mlp) * (width + 4)
        if self.placement.trainer and width == 2:
            one_layer += 2 * 4 * tokens * attention * width  # Spread out for the fused kernel.
        scored_loops = spec.loops if self.config.algorithm.objective == "rltt" else 1
        head = 2 * 4 * scored_loops * chunk_size(tokens) * vocabulary
        head += vocabulary * spec.hidden * (width + 4 * (not self.architecture.lora))
        return tokens * spec.loops * spec.layers * saved * width + max(one_layer, head)

    def _options(self) -> Iterator[tuple[int, bool]]:
        """Yield (row size, rematerialize) from the fastest to the smallest."""
        train, rollout = self.config.train, self.config.rollout
        sizes = [train.microbatch_tokens] if train.microbatch_tokens != "auto" else []
        if not sizes:
            group = self.prompt_tokens + rollout.group_size * rollout.max_new_tokens
            share = group * rollout.prompts_per_step // (self.placement.fsdp * train.minibatches)
            # A row should hold a whole group where the prompt is much of it.
            most = (
                _GPU_ROW_TOKENS
                if self.placement.trainer
                else max(_CPU_ROW_TOKENS, min(group, 2 * self.prompt_tokens))
            )
            sizes = [min(share, most)]
            while sizes[-1] > self.longest:
                sizes.append(sizes[-1] // 2)
        for rematerialize in (
            (False, True) if train.rematerialize == "auto" else (train.rematerialize,)
        ):
            for size in sizes:
                yield Shapes.of(1, size, self.longest).sizes[-1], rematerialize

    def _has_room(self, tokens: int, rematerialize: bool) -> bool:
        memory = self.memory(tokens, rematerialize)
        if not self.placement.trainer:
            return memory.activations <= _CPU_ACTIVATION_BYTES
        return self._trainer_peak(memory) <= self._trainer_room()

    def _trainer_peak(self, memory: Memory) -> int:
        decoding = memory.weights + memory.optimizer + memory.engine
        return max(memory.trainer, decoding if self.placement.layout == "inline" else 0)

    def _trainer_room(self) -> float:
        return min(gpu.bytes for gpu in self.placement.trainer) * self.placement.trainer_share
