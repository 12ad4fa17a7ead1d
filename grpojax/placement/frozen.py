"""A teacher's or a reward model's part of the memory plan, and the passes that it will run.

Both lie on the trainer's mesh, split as the policy is, in the compute type or in 4 bits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from jax.sharding import Mesh

from grpojax.config.schema import Config
from grpojax.errors import Refusal
from grpojax.learner.forward import ForwardPass
from grpojax.learner.packing import Shapes, round_up
from grpojax.models.ops.attention import least_block
from grpojax.models.ops.kernels import Candidates, Kernels
from grpojax.models.ops.numerics import Numerics
from grpojax.models.sharding import MeshShape, shard_bytes
from grpojax.models.spec import Spec
from grpojax.models.tensors import Architecture
from grpojax.placement.activations import scoring_bytes
from grpojax.placement.compatibility import context_fault
from grpojax.placement.layouts import Placement
from grpojax.placement.tower import feature_bytes, tower_bytes

_REWARD_ROW_ON_GPUS, _REWARD_ROW_ON_CPUS = 8192, 512
_OTHER_TOKENIZER = 1.25
"""How many more tokens than the policy's a reward model's tokenizer is planned to make."""


@dataclass(frozen=True)
class FrozenSpec:
    """The model that a config key names."""

    key: str
    spec: Spec
    quantized: bool
    is_reward: bool

    def architecture(self, numerics: Numerics = Numerics()) -> Architecture:
        """List its tensors."""
        return Architecture(
            self.spec, numerics, quantized=self.quantized, frozen=True, classifier=self.is_reward
        )


@dataclass(frozen=True)
class FrozenPlan:
    """A frozen model on a placement. `prompt_tokens` is the policy's longest prompt."""

    model: FrozenSpec
    config: Config
    placement: Placement
    prompt_tokens: int

    @cached_property
    def architecture(self) -> Architecture:
        """Its tensors, in the run's compute type."""
        return self.model.architecture(
            Numerics(self.config.model.dtype, not self.placement.trainer)
        )

    @cached_property
    def mesh(self) -> MeshShape:
        """The trainer's, but with as much of its `context` as this model's heads allow."""
        mesh = self.placement.mesh
        while mesh.context > 1 and context_fault(self.model.spec, mesh.tensor, mesh.context):
            mesh = replace(mesh, fsdp=mesh.fsdp * 2, context=mesh.context // 2)
        return mesh

    @property
    def longest(self) -> int:
        """The tokens of the longest sequence that it is planned for."""
        tokens = self.prompt_tokens + self.config.rollout.max_new_tokens
        if not self.model.is_reward:
            return tokens
        return min(int(tokens * _OTHER_TOKENIZER), self.model.spec.max_positions) + 1

    @property
    def weight_bytes(self) -> int:
        """A device's part of its weights."""
        tensors, sizes = self.architecture.tensors.values(), self.mesh.sizes
        return sum(shard_bytes(self.architecture, tensor, sizes) for tensor in tensors)

    def scoring_bytes(self, learners_row: int) -> int:
        """Estimate what one of its micro-batches takes on a device."""
        tokens = self._row(learners_row) // self.mesh.context
        text = scoring_bytes(self.architecture, self.mesh.tensor, self.kernels(), tokens)
        tower = tower_bytes(self.architecture, self.longest)
        return max(text, tower) + feature_bytes(self.architecture, tokens)

    def kernels(self) -> Candidates:
        """List the fast kernels to try, the fastest first."""
        # A reward model's text may be longer than planned, so all its windows stay in force.
        longest = self.model.spec.max_positions + 1 if self.model.is_reward else self.longest
        return self.placement.kernels(self.architecture, longest, self.config.run.deterministic)

    def shapes(self, learners_row: int, kernels: Kernels) -> Shapes:
        """Give the shapes of its micro-batches."""
        row = self._row(learners_row)
        return Shapes.of(self.mesh.fsdp, row, self.prompt_tokens, kernels.cudnn)

    def forward(self, mesh: Mesh, kernels: Kernels) -> ForwardPass:
        """Give its forward pass, at the policy's temperature."""
        temperature, block = self.config.rollout.temperature, least_block(self.longest)
        return ForwardPass(
            self.architecture, mesh, temperature, kernels, block=block, context=self.mesh.context
        )

    def _row(self, learners_row: int) -> int:
        """A reward model has its own size, since it works in what a waking engine leaves."""
        if not self.model.is_reward:
            return learners_row
        rollout = self.config.rollout
        share = -(-rollout.prompts_per_step * rollout.group_size // self.placement.rows)
        usual = _REWARD_ROW_ON_GPUS if self.placement.trainer else _REWARD_ROW_ON_CPUS
        return round_up(max(self.longest, min(usual * self.mesh.context, share * self.longest)), 64)


@contextmanager
def about(key: str) -> Iterator[None]:
    """Have a refusal say which model it means."""
    try:
        yield
    except Refusal as refusal:
        raise Refusal(f"{key}: {str(refusal).removeprefix('model.name: ')}") from None
