"""Config keys that would change what is trained, and that a user's own loop never reads."""

from grpojax.config.schema import Config, default_of
from grpojax.errors import Refusal

_HARMLESS = (
    *("clip_low", "clip_high", "dual_clip", "routing_replay", "router_aux_coef"),
    *("name", "baseline", "scale", "objective", "aggregation", "importance_cap"),
)
"""Of `algorithm`, the keys that apply, and those that only spell out a preset."""


def refuse_what_is_not_read(config: Config) -> None:
    """Name all such keys that are set."""
    algorithm, train = config.algorithm, config.train
    are_set = {
        **{
            f"algorithm.{k}": x != default_of("algorithm", k)
            for k, x in algorithm
            if k not in _HARMLESS
        },
        "algorithm.baseline": algorithm.has_critic,
        "algorithm.objective": algorithm.objective not in ("clip", "cispo", "cross_entropy"),
        "environment": config.environment.is_set,
        "callbacks": config.callbacks,
        "run.stop_after": config.run.stop_after,
        "rollout.max_staleness": config.rollout.max_staleness,
        "train.minibatches": train.minibatches > 1,
        "train.passes": train.passes > 1,
        "checkpoint.keep_best": config.checkpoint.keep_best,
    }
    if keys := ", ".join(key for key, is_set in are_set.items() if is_set):
        raise Refusal(f"{keys}: grpojax.Trainer leaves that to your loop. Leave it out.")
    if (train.schedule != "constant" or train.warmup_ratio) and not train.steps:
        raise Refusal("train.schedule and train.warmup_ratio need train.steps in your own loop.")
