"""Which layers share a stack of tensors, and which stacks share a scan.

Qwen3's 36 equal layers are one stack. In Qwen3.5 every fourth layer attends, so it has four stacks,
and one turn of its scan runs a layer of each. Such stacks are a stage. DeepSeek-V3 has two stages,
of 3 dense layers and of 58 with experts. So has a small Gemma 4, whose later layers have no keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from grpojax.models.blocks.attention import Attention
from grpojax.models.blocks.block import Block, Experts, Parts
from grpojax.models.blocks.delta_net import DeltaNet

Blocks = tuple[Block, ...]
"""One layer's."""


@dataclass(frozen=True)
class Stack:
    """The `layers` that have these `blocks`. The `prefix` keeps its parts' names from others'."""

    blocks: Blocks
    layers: range
    prefix: str

    @property
    def attention(self) -> Attention | None:
        """The block that attends, if there is one."""
        return next((block for block in self.blocks if isinstance(block, Attention)), None)

    @property
    def delta_net(self) -> DeltaNet | None:
        """The block that keeps a state, if there is one."""
        return next((block for block in self.blocks if isinstance(block, DeltaNet)), None)

    @property
    def has_experts(self) -> bool:
        """Whether it routes its tokens."""
        return any(isinstance(part, Experts) for part in self.parts().values())

    def parts(self) -> Parts:
        """List the parts, by their names within a layer."""
        return {name: part for block in self.blocks for name, part in block.parts().items()}


Stage = tuple[Stack, ...]


def stages_of(*runs: Sequence[Blocks]) -> tuple[Stage, ...]:
    """Make a stage of each run of layers, with a stack for each layer of its shortest period."""
    periods = [(run, _period(list(run))) for run in runs if run]
    is_one_stack = sum(period for _, period in periods) == 1
    stages, start, count = [], 0, 0
    for run, period in periods:
        stage, end = [], start + len(run)
        for place in range(period):
            prefix = "" if is_one_stack else f"{count + place}."
            stage.append(Stack(run[place], range(start + place, end, period), prefix))
        stages.append(tuple(stage))
        start, count = end, count + period
    return tuple(stages)


def _period(run: list[Blocks]) -> int:
    return next(n for n in range(1, len(run) + 1) if run == run[:n] * (len(run) // n))
