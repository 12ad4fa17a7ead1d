"""Direct preference optimization (arXiv 2305.18290). The reference is the initial model."""

from grpojax.algorithms.preferences import Preferences
from grpojax.learner.sample import TrainingSample
from grpojax.learner.scoring import TokenScores


class Dpo(Preferences):
    """A side's score is β × Σ (log p − log p_reference), over the tokens that sft would learn."""

    def score(self, sample: TrainingSample, found: TokenScores) -> float:
        """Give one side's implicit reward."""
        log_ratios = found.logprobs - sample.reference_logprobs
        return self.config.algorithm.beta * float(log_ratios[sample.trained].sum())
