"""The floating-point operations that a pass over some samples needs, for `mfu` and the benchmarks.

Each prompt counts once, and padding and recomputation not at all. A multiplication and its addition
are two operations. This is the model FLOPs of PaLM (arXiv 2204.02311, appendix B), with attention
counted over the pairs of tokens that really see each other.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from grpojax.learner.sample import TrainingSample
from grpojax.models.blocks.block import Linear
from grpojax.models.spec import Spec


class Work(NamedTuple):
    """The operations of a forward pass: products with weights, and attention's own two."""

    weights: int
    attention: int

    @staticmethod
    def of(spec: Spec, tokens: int, scored: int, pairs: float) -> "Work":
        """Count for `tokens` in the layers, `scored` in the head, and all layers' `pairs`.

        A pair counts as many times as its heads are wider than the spec's.
        """
        weights = scored * spec.vocabulary * spec.hidden
        for stack in spec.stacks:
            sizes, parts = spec.sizes(stack), stack.parts().values()
            layer = sum(sizes[p.outputs] * sizes[p.inputs] for p in parts if isinstance(p, Linear))
            if spec.experts and stack.has_experts:
                layer += spec.experts.choices * 3 * spec.experts.size * spec.hidden
            if delta := stack.delta_net:  # A token reads its state twice, and adds to it once.
                layer += 3 * sizes["delta_values"] * delta.key_size
            weights += tokens * spec.loops * len(stack.layers) * layer
        return Work(2 * weights, int(4 * pairs * spec.loops * spec.heads * spec.head_size))

    def with_gradient(self, frozen: bool = False) -> int:
        """Add the backward pass: a product for each input, and one for each weight that learns."""
        return (2 if frozen else 3) * self.weights + 3 * self.attention


def needed_work(spec: Spec, samples: Sequence[TrainingSample]) -> Work:
    """Count a forward pass over samples."""
    prompts = {s.prefix_key: len(s.prefix) for s in samples}.values()
    runs = [(0, prompt) for prompt in prompts]
    runs += [(len(s.prefix), len(s.prefix) + len(s.ids) - 1) for s in samples]
    sizes = {n: s.attention.head_size for s in spec.stacks if s.attention for n in s.layers}
    kinds = Counter(zip(spec.windows, (sizes[n] for n in sorted(sizes)), strict=True))
    pairs = sum(
        layers * size / spec.head_size * (_pairs(end, window) - _pairs(start, window))
        for (window, size), layers in kinds.items()
        for start, end in runs
    )
    tokens = sum(end - start for start, end in runs)
    return Work.of(spec, tokens, sum(len(sample.ids) for sample in samples), pairs)


def _pairs(tokens: int, window: int) -> int:
    """Count the keys that a sequence's first `tokens` see, with 0 for no window."""
    reach = min(window or tokens, tokens)
    return reach * (reach + 1) // 2 + (tokens - reach) * reach
