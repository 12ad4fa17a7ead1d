import pytest

from grpojax.cli.main import main
from grpojax.config.loading import load
from grpojax.planning.plan import make_plan
from grpojax.training.metric_check import metric_names

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["value/mean", "value/clip_ratio", "kl_coef", "tokens/generated"])
def test_checkpoints_can_be_ranked_by_any_logged_metric(job, name):
    words = ["rewards=[length]", "checkpoint.keep_best=1", f"checkpoint.metric={name}"]
    assert main(["check", str(job.file), *words, "algorithm.name=ppo"]) == 0
    assert main(["check", str(job.file), *words]) == (0 if name == "tokens/generated" else 2)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"algorithm.name": "ppo", "data.validation": 2, "validation.samples": 2},
        {"algorithm.name": "dapo", "algorithm.kl_coef": 0.1, "rollout.max_new_tokens": 24},
        {"algorithm.name": "distill", "data.validation": 2, "rewards": []},
    ],
    ids=["grpo", "ppo", "dapo", "distill"],
)
def test_the_declared_metrics_are_those_that_a_run_logs(job, models, keys):
    keys = {"rewards": [{"function": "regex", "args": {"pattern": "[0-3]"}}]} | keys
    if not keys["rewards"]:
        keys["algorithm.teacher"] = models(seed=1)
    result = job.train(rewards=keys.pop("rewards"), train__steps=1, **keys)
    logged = {name for record in (*result.metrics, *result.validation) for name in record}
    assert set(metric_names(make_plan(load(job.folder / "run/config.yaml")))) == logged
