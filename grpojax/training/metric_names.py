"""Which metrics a run can ever log, so that a name that cannot exist is refused at the start."""

import difflib
from collections.abc import Collection, Sequence

from grpojax.config.schema import Config
from grpojax.errors import Refusal
from grpojax.rewards.conventions import Reward
from grpojax.rewards.judge import reward_names
from grpojax.samples import Prompt

_OF_SAMPLES = (
    *("reward", "reward_std", "frac_reward_zero_std"),
    *("completions/mean_length", "completions/clipped_ratio", "completions/invalid_ratio"),
)
_OF_UPDATES = (
    *("step", "loss", "grad_norm", "entropy", "learning_rate", "sampling/logprob_gap", "step_time"),
    *("clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean"),
    *("tokens/per_second", "mfu"),
)


def check_metrics(config: Config, rewards: Sequence[Reward], validation: Sequence[Prompt]) -> None:
    """Check `checkpoint.metric` and `algorithm.filter_metric`, as far as the config can tell.

    Numbers that reward functions report are known only once they have run, and are checked then.
    """
    names, algorithm, metric = reward_names(rewards), config.algorithm, config.checkpoint.metric
    if not any(reward.may_report for reward in rewards):
        require("algorithm.filter_metric", algorithm.filter_metric, ["reward", *names])
    if not ranks_checkpoints(config):
        return
    if metric.startswith("validation/") and not validation:
        raise Refusal(f"checkpoint.metric is {metric}, but data.validation is not set.")
    of_samples = [*_OF_SAMPLES, *(f"rewards/{name}/mean" for name in names)]
    known = [
        *of_samples,
        *_OF_UPDATES,
        *(f"validation/{name}" for name in of_samples if validation),
    ]
    known += {f"validation/{prompt.row.columns.get('data_source')}/reward" for prompt in validation}
    known += ["kl", "kl_per_completion"] * bool(algorithm.kl_coef)
    known += ["value/loss", "value/explained_variance"] * (algorithm.baseline == "value")
    if not any(reward.may_report for reward in rewards):
        require("checkpoint.metric", metric, known)


def ranks_checkpoints(config: Config) -> bool:
    """Tell whether the user has asked for `checkpoint.metric` at all."""
    return bool(config.checkpoint.keep_best) or config.checkpoint.metric != "validation/reward"


def require(key: str, name: str, known: Collection[str]) -> None:
    """Refuse a name that is not among those known."""
    if name not in known:
        nearest = difflib.get_close_matches(name, known, n=3, cutoff=0)
        raise Refusal(
            f"{key}: this run has no {name!r}. The nearest that it has: {', '.join(nearest)}."
        )
