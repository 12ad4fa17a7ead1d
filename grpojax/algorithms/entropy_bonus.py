"""An entropy bonus whose weight follows a target, as in Skywork-OR1 (arXiv 2505.22312)."""

from grpojax.config.algorithm import AlgorithmConfig


class EntropyBonus:
    """The weight rises after a step whose entropy was at most the target, and falls after others.

    It applies only after a step of the first kind. With a target of 1 and a delta of 0.1, the
    entropies 0.9, 0.8, 1.2 and 0.9 give the next steps the weights 0.1, 0.2, 0 and 0.2.
    """

    def __init__(self, config: AlgorithmConfig) -> None:
        self._config = config
        self.state = {"entropy_coef": config.entropy_coef, "entropy_is_low": 0.0}

    @property
    def applied(self) -> float:
        """The weight for the next step."""
        return self.state["entropy_coef"] if self.state["entropy_is_low"] else 0.0

    def observe(self, entropy: float) -> None:
        """Take in a step's mean entropy."""
        config = self._config
        is_low = entropy <= (config.entropy_target or 0)
        change = config.entropy_coef_delta if is_low else -config.entropy_coef_delta
        coef = min(max(self.state["entropy_coef"] + change, 0.0), config.entropy_coef_max)
        self.state = {"entropy_coef": coef, "entropy_is_low": float(is_low)}
