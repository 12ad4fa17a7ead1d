"""Refusing, at the start, a config that names a metric which its run can never log."""

from grpojax.algorithms import ALGORITHMS
from grpojax.algorithms.distillation import TEACHER_KL
from grpojax.algorithms.settings import loss_of
from grpojax.algorithms.supervised import Supervised
from grpojax.data.prompts import Prompts
from grpojax.errors import Refusal
from grpojax.learner import expert_metrics, totals
from grpojax.planning.plan import Plan
from grpojax.records import recorder
from grpojax.rewards import runner, summary
from grpojax.rewards.assignment import reward_names
from grpojax.rollout import scheduler
from grpojax.runtime import meters
from grpojax.runtime.metrics import require
from grpojax.training import dataset_source


def metric_names(plan: Plan) -> list[str]:
    """Collect the names that each part declares. Users' reward functions may add their own."""
    config, data, kind = plan.config, plan.data, ALGORITHMS[plan.config.algorithm.kind]
    return [
        *(
            dataset_source.metric_names(data, kind)
            if issubclass(kind, Supervised)
            else _of_rollouts(plan)
        ),
        *kind.metric_names(config),
        *totals.metric_names(loss_of(config)),
        *(expert_metrics.METRICS if plan.memory_plan.architecture.spec.experts else []),
        *([expert_metrics.MISMATCH] if plan.memory_plan.replays_routes else []),
        *meters.metric_names(plan.memory_plan.peak_operations),
        *recorder.METRICS,
    ]


def _of_rollouts(plan: Plan) -> list[str]:
    config, counts = plan.config, runner.metric_names(plan.rewards)

    def summarized(prompts: Prompts, size: int) -> list[str]:
        return summary.metric_names(plan.rewards, prompts.rows, size, config.environment.is_set)

    held_out = summarized(plan.validation, config.validation.samples) + counts
    return [
        *summarized(plan.train, config.rollout.group_size),
        *counts,
        *(f"validation/{name}" for name in held_out if plan.validation),
        *([TEACHER_KL] if plan.validation and config.algorithm.teacher else []),
        *scheduler.metric_names(config),
        *recorder.OF_ADVANTAGES,
        *(f"time/rewards/{name}" for name in reward_names(plan.rewards)),
        *(["time/tools"] if config.environment.is_set else []),
    ]


def check_metrics(plan: Plan) -> None:
    """Check `checkpoint.metric` and `algorithm.filter_metric`, as far as the config can tell.

    Numbers that reward functions report are known only once they have run, and are checked then.
    """
    config, metric = plan.config, plan.config.checkpoint.metric
    if config.checkpoint.is_ranked and metric.startswith("validation/") and not plan.validation:
        raise Refusal(f"checkpoint.metric is {metric}, but data.validation is not set.")
    if any(reward.may_report for reward in plan.rewards) and not plan.data.demonstrations:
        return
    filters = ["reward", *reward_names(plan.rewards)]
    require("algorithm.filter_metric", config.algorithm.filter_metric, filters)
    require("validation.pass_reward", config.validation.pass_reward or "reward", filters)
    if config.checkpoint.is_ranked:
        require("checkpoint.metric", metric, metric_names(plan))
