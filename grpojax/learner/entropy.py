"""The entropy of samples that get no gradient.

Groups that have collapsed to one answer have equal rewards, and so are skipped. A curve without
them would hide the very collapse that it is watched for.
"""

from collections.abc import Sequence
from functools import lru_cache

import jax

from grpojax.learner.forward import ForwardPass
from grpojax.learner.packing import Microbatch
from grpojax.learner.sample import TrainingSample
from grpojax.learner.scoring import ScoringPasses
from grpojax.models.sharding import replicated
from grpojax.models.tensors import Params


@lru_cache(maxsize=16)
def entropy_program(forward: ForwardPass) -> jax.stages.Wrapped:
    """Give each slot's entropy, in the place of a scoring program's log-probability."""

    def entropy(params: Params, batch: Microbatch) -> tuple[jax.Array, None]:
        return forward(params, batch).entropy_RT, None

    options = forward.architecture.numerics.compiler_options
    return jax.jit(entropy, out_shardings=replicated(forward.mesh), compiler_options=options)


class EntropyPasses(ScoringPasses):
    """Forward passes that give entropies."""

    def sums(self, params: Params, samples: Sequence[TrainingSample]) -> tuple[float, int]:
        """Give the summed entropy of the skipped samples' own tokens, and the number of those."""
        masks = {s: s.trained if s.unrewarded is None else s.unrewarded for s in samples}
        masks = {sample: mask for sample, mask in masks.items() if sample.skipped and mask.any()}
        if not masks:
            return 0.0, 0
        pairs = zip(self.score(params, list(masks)), masks.values(), strict=True)
        found = [entropy[mask] for (entropy, _), mask in pairs]
        return sum(float(own.sum()) for own in found), sum(map(len, found))

    def _program(self, forward: ForwardPass) -> jax.stages.Wrapped:
        return entropy_program(forward)

    def _compiled(self) -> str:
        return "the entropy's pass"
