"""The memory plan: bytes per device from shapes alone, and the settings that `auto` chooses."""

from dataclasses import dataclass, replace
from functools import cached_property

from jax.sharding import Mesh

from grpojax.algorithms.own_loss import own_loss_of
from grpojax.algorithms.settings import needs_reference
from grpojax.config.schema import Config
from grpojax.engines.publisher import engine_architecture
from grpojax.learner.forward import ForwardPass, Rematerialize
from grpojax.learner.kernels import OF_ENGINE
from grpojax.learner.own_loss import OwnLoss
from grpojax.learner.packing import Shapes
from grpojax.models.images import REMEMBERED_BYTES
from grpojax.models.ops.attention import least_block
from grpojax.models.ops.kernels import Candidates, Kernels
from grpojax.models.sharding import shard_bytes
from grpojax.models.tensors import Architecture, Tensor
from grpojax.placement.activations import (
    activation_bytes,
    exchange_bytes,
    input_bytes,
    projection_bytes,
)
from grpojax.placement.engine_memory import EngineMemory, groups_in_a_round
from grpojax.placement.frozen import FrozenPlan, FrozenSpec
from grpojax.placement.gpus import GIB
from grpojax.placement.layouts import SHARED_GPU, Placement
from grpojax.placement.row_sizes import row_options
from grpojax.placement.tower import feature_bytes, tower_bytes

_CPU_ACTIVATION_BYTES = 2 * GIB
_NUCLEUS = 64
"""The mean size of a set under top-p that the plan allows for."""
_MARGIN = 0.05
"""The share of the activations that `auto` keeps free, because they are an estimate."""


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
class MemoryPlan:
    """A model and a workload on a placement. `prompt_tokens` is the longest training prompt."""

    config: Config
    architecture: Architecture
    placement: Placement
    prompt_tokens: int
    trains: bool = True
    frozen_specs: tuple[FrozenSpec, ...] = ()

    @cached_property
    def engine(self) -> EngineMemory:
        """The engine's part of the plan."""
        groups = groups_in_a_round(self.config)
        return EngineMemory(
            self.config.rollout, self.architecture, self.placement, self.prompt_tokens, groups
        )

    @cached_property
    def frozen(self) -> dict[str, FrozenPlan]:
        """Any teacher and reward models, by their config keys."""
        return {
            model.key: FrozenPlan(model, self.config, self.placement, self.prompt_tokens)
            for model in self.frozen_specs
        }

    @property
    def longest(self) -> int:
        """The tokens of the longest sequence."""
        return self.prompt_tokens + self.config.rollout.max_new_tokens

    @cached_property
    def own_loss(self) -> OwnLoss | None:
        """The user's loss, if there is one."""
        return own_loss_of(self.config)

    @property
    def reference_bytes(self) -> int:
        """A device's part of the initial weights that KL is measured against."""
        if not needs_reference(self.config):
            return 0
        return self._trained_bytes * self.architecture.value_bytes // 4

    @property
    def peak_operations(self) -> float | None:
        """What all the trainer's GPUs can compute in a second, if that is known."""
        placement, is_bfloat16 = self.placement, self.architecture.dtype == "bfloat16"
        if not (placement.trainer and (kind := placement.trainer[0].kind) and is_bfloat16):
            return None
        return kind.peak * placement.mesh.size

    @property
    def replays_routes(self) -> bool:
        """Whether the engine reports its experts to the learner. vLLM can do that only on GPUs."""
        algorithm, placement = self.config.algorithm, self.placement
        is_wanted = self.architecture.spec.experts and algorithm.routing_replay and self.trains
        can_report = placement.engine == "jax" or (placement.engine == "vllm" and placement.trainer)
        return bool(is_wanted and can_report)

    @property
    def set_width(self) -> int:
        """The most members of a token's set under top-p or top-k, and otherwise 0.

        vLLM keeps all that tie with the last of the top k. In bfloat16 those may be a quarter more.
        """
        if not (self.trains and (top_k := self.config.rollout.most_candidates)):
            return 0
        return min(top_k + top_k // 2 + 16, self.architecture.spec.vocabulary)

    def kernels(self) -> Candidates:
        """List the fast kernels to try, the fastest first."""
        return self.placement.kernels(
            self.architecture, self.longest, self.config.run.deterministic
        )

    def engine_kernels(self) -> Candidates:
        """List those for the JAX engine."""
        return self.placement.kernels(self.architecture, self.longest, False, OF_ENGINE)

    def shapes(self, kernels: Kernels) -> Shapes:
        """Give the shapes of the micro-batches."""
        row = self.choose()[0]
        shapes = Shapes.of(self.placement.mesh.fsdp, row, self.prompt_tokens, kernels.cudnn)
        shapes = replace(shapes, whole_groups=self.config.algorithm.has_pairs)
        if self.own_loss:
            shapes = replace(shapes, sequences=self.own_loss.sequences_a_row)
        if (spec := self.architecture.spec).experts and self.replays_routes:
            shapes = replace(shapes, routes=(spec.layers, spec.experts.choices))
        return replace(shapes, set_width=self.set_width)

    def forward(self, mesh: Mesh, kernels: Kernels) -> ForwardPass:
        """Give the forward pass that this plan counts on."""
        algorithm, own = self.config.algorithm, self.own_loss
        return ForwardPass(
            self.architecture,
            mesh,
            self.config.rollout.temperature,
            kernels,
            rematerialize=self.choose()[1],
            every_loop=algorithm.objective == "rltt",
            entropy_gradient=algorithm.rewards_entropy or bool(own and "entropy" in own.wants),
            block=least_block(self.longest),
            router_aux_coef=algorithm.router_aux_coef,
            spared=tuple(self.spared(*self.choose())),
            context=self.placement.mesh.context,
        )

    def divided(self) -> "MemoryPlan":
        """Give a resident engine the memory that the trainer does not need during rollouts."""
        placement, is_auto = self.placement, self.config.rollout.memory_share == "auto"
        is_spare = placement.sleeps or (placement.layout == "resident" and not self.trains)
        if not (placement.trainer and is_spare and (is_auto or placement.offloads)):
            return self
        # An engine that never sleeps must also leave room for converting what is published.
        held = self._resting_bytes() if placement.sleeps else 1.3 * self._resting_bytes() + GIB
        return replace(self, placement=placement.beside(held))

    def gains_by_offload(self) -> bool:
        """Tell whether vLLM is short of cache, and the trainer's state would at least double it."""
        if not (self.placement.trainer and self.placement.sleeps):
            return False
        return (
            self.engine.is_short_of_cache()
            and self.engine.vllm_cache_bytes() < self._resting_bytes()
        )

    def choose(self) -> tuple[int, Rematerialize]:
        """Give the row size and whether to rematerialize: as set, else the fastest that fits."""
        options = list(
            row_options(self.config, self.architecture.spec, self.placement, self.prompt_tokens)
        )
        return next((option for option in options if self.has_room(*option)), options[-1])

    def fits(self) -> bool:
        """Tell whether the run fits its GPUs. A CPU run is never refused: hosts can swap."""
        return not self.shortfall()

    def shortfall(self) -> str:
        """Say what does not fit, if anything."""
        if not self.placement.trainer:
            return ""
        memory = self.memory(*self.choose())
        demands = [("trainer", self.trainer_peak(memory), self.trainer_room())]
        for gpu in (gpu for replica in self.placement.replicas for gpu in replica):
            demands.append(("engine", memory.engine, gpu.bytes * self.placement.engine_share))
        if self.placement.sleeps:
            left = self.placement.trainer[0].bytes * (SHARED_GPU - self.placement.engine_share)
            demands.append(("trainer, beside the engine,", self._resting_bytes(), left + 1))
        for who, need, room in demands:
            if need > room:
                return (
                    f"The {who} needs {need / GIB:.1f} GiB on each GPU, and has {room / GIB:.1f}."
                )
        return ""

    def memory(self, tokens: int, rematerialize: Rematerialize) -> Memory:
        """Estimate for rows of `tokens`."""
        least, spared = self._least(tokens, rematerialize), self.spared(tokens, rematerialize)
        return replace(least, activations=least.activations + sum(spared.values()))

    def spared(self, tokens: int, rematerialize: Rematerialize) -> dict[str, int]:
        """Choose the projections that need not be computed again, and give their results' bytes."""
        is_open = self.config.train.rematerialize in ("auto", "partly") and self.trains
        if not (rematerialize and is_open and self.placement.trainer):
            return {}
        least = self._least(tokens, rematerialize)
        spare = (self.trainer_room() - least.trainer - _MARGIN * least.activations) / (1 + _MARGIN)
        mesh, chosen = self.placement.mesh, {}
        sizes = projection_bytes(self.architecture, mesh.tensor, tokens // mesh.context)
        for name in sorted(sizes, key=lambda name: -sizes[name]):
            if sizes[name] <= spare:
                chosen[name], spare = sizes[name], spare - sizes[name]
        return chosen

    def _least(self, tokens: int, rematerialize: Rematerialize) -> Memory:
        config, placement = self.config, self.placement
        trained, weights = self._trained_bytes, self._weight_bytes
        policy = self.engine.weight_bytes
        engine = self.engine.bytes(trained) if placement.has_engine else 0

        # The host holds a checkpoint being saved, any state that is parked, and the segment.
        held = weights + 5 * trained if placement.offloads else 3 * trained
        host = held * (len(placement.trainer) or placement.mesh.size)
        if placement.replicas:
            host += policy
        if placement.sleeps and engine_architecture(self.architecture).lora:
            # Each sleeping replica keeps its base there.
            host += policy * len(placement.replicas)
        host += self._batch_set_bytes
        loops = self.architecture.spec.loops if config.algorithm.objective == "rltt" else 1
        mesh, own = placement.mesh, tokens // placement.mesh.context
        activations = activation_bytes(
            self.architecture, mesh.tensor, self.kernels(), own, rematerialize, loops
        )
        if mesh.context > 1:
            activations += exchange_bytes(self.architecture, mesh.tensor, own)
        if rematerialize == "offload":
            host += input_bytes(self.architecture, own) * len(placement.trainer)
        if self.set_width:  # Two micro-batches' sets, and the head's mask with its probabilities.
            chunk = self.architecture.numerics.head_chunk(own)
            logits = chunk * self.architecture.spec.vocabulary // mesh.tensor
            slots = tokens * (mesh.fsdp + 1 if mesh.context > 1 else 1)  # Then each has all rows'.
            activations += 2 * 4 * slots * (self.set_width + 1) + (1 + 4 * loops) * logits
        if tower := self.architecture.spec.tower:
            activations = max(
                activations, tower_bytes(self.architecture, self.longest, tower.trained)
            )
            activations += feature_bytes(self.architecture, own)
            host += REMEMBERED_BYTES
        activations = max([activations, *(p.scoring_bytes(tokens) for p in self.frozen.values())])
        return Memory(weights, 2 * trained, trained, activations, engine, host)

    def unstacks(self) -> bool:
        """Tell whether a second copy of the JAX engine's weights takes at most half its spare room.

        The copy only makes decoding faster, so no run is refused for it.
        """
        placement, memory = self.placement, self.memory(self.longest, rematerialize=True)
        if not placement.trainer:
            return self.engine.weight_bytes <= placement.cache_bytes
        if placement.layout == "inline":
            spare = self.trainer_room() - memory.weights - memory.optimizer - memory.engine
        else:
            spare = placement.replicas[0][0].bytes * placement.engine_share - memory.engine
        return self.engine.weight_bytes <= spare / 2

    def trainer_room(self) -> float:
        """Give the bytes that the trainer may take on each GPU."""
        return min(gpu.bytes for gpu in self.placement.trainer) * self.placement.trainer_share

    @cached_property
    def _trained_bytes(self) -> int:
        return sum(self._shard(t) for t in self.architecture.tensors.values() if t.trainable)

    @cached_property
    def _weight_bytes(self) -> int:
        own = sum(map(self._shard, self.architecture.tensors.values()))
        return own + self.reference_bytes + sum(plan.weight_bytes for plan in self.frozen.values())

    @property
    def _batch_set_bytes(self) -> int:
        """The sets of a batch at its full length, and of any that is sampled ahead."""
        if not self.set_width:
            return 0
        rollout = self.config.rollout
        members = min(
            rollout.most_candidates or 0, _NUCLEUS if rollout.top_p < 1 else self.set_width
        )
        tokens = rollout.prompts_per_step * rollout.group_size * rollout.max_new_tokens
        return 4 * (members + 1) * tokens * (2 if rollout.max_staleness else 1)

    @property
    def _reward_models(self) -> list[FrozenPlan]:
        return [plan for plan in self.frozen.values() if plan.model.is_reward]

    @property
    def _reward_pass_bytes(self) -> int:
        return max((plan.scoring_bytes(0) for plan in self._reward_models), default=0)

    def _resting_bytes(self) -> int:
        """Give what the trainer keeps on each GPU while the engine samples. Reward models stay."""
        state = self._weight_bytes + (2 * self._trained_bytes if self.trains else 0)
        if self.placement.offloads:
            state = sum(plan.weight_bytes for plan in self._reward_models)
        return state + self._reward_pass_bytes + self._waiting_gradient_bytes

    @property
    def _waiting_gradient_bytes(self) -> int:
        """A user's own loop may sample in the middle of a step."""
        return self._trained_bytes if self.config.run.own_loop and self.trains else 0

    def _shard(self, tensor: Tensor) -> int:
        return shard_bytes(self.architecture, tensor, self.placement.mesh.sizes)

    def has_room(self, tokens: int, rematerialize: Rematerialize) -> bool:
        """Tell whether the trainer fits with such rows, and with a margin."""
        memory = self._least(tokens, rematerialize)
        if not self.placement.trainer:
            return memory.activations <= _CPU_ACTIVATION_BYTES
        return self.trainer_peak(memory) + _MARGIN * memory.activations <= self.trainer_room()

    def trainer_peak(self, memory: Memory) -> int:
        """Give the most that the trainer holds on a device, in an update or while it samples."""
        sampling = memory.weights + self._reward_pass_bytes + self._waiting_gradient_bytes
        if self.placement.layout == "inline":
            sampling += memory.engine
        return max(memory.trainer, sampling + memory.optimizer) if self.trains else sampling
