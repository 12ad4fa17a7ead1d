"""Each finding, on a real small run that was made to go wrong in that way."""

import json
import tarfile
import time

import pytest

import grpojax
from grpojax.cli.main import main
from grpojax.config.loading import load
from grpojax.records import findings
from grpojax.records.explain import explain
from grpojax.records.findings import Logs
from grpojax.records.folder import RunFolder
from tests.conftest import ROOT
from tests.numpy_learner import stand_ins  # noqa: F401

FAULTS = {"no_signal", "truncation", "entropy_collapse", "logprob_gap", "gradient_spike"}


def found(job, name="run"):
    by_name = {one.finding: one for one in explain(job.run(name))}
    print(*by_name.values(), sep="\n")
    return by_name


def brevity(completions):
    return [-len(set(text)) / 100 for text in completions]


def solved(completions):
    return [0.0] * len(completions)


class Slowness:
    """After two steps of compiling, each wait is as long as all that came since the last one."""

    def __init__(self):
        self.since, self.step = None, 0

    def wait(self):
        if self.step >= 2:
            time.sleep(min(time.monotonic() - self.since, 5))
        self.since = time.monotonic()


def test_a_task_reward_that_never_moves_is_not_hidden_by_a_penalty(job, capsys):
    metrics = job.train(rewards=[brevity, solved], train__steps=10).metrics
    assert all(step["grad_norm"] > 0 for step in metrics)
    assert "warning: no_signal, from step 1: The reward solved" in capsys.readouterr().err

    assert main(["explain", str(job.run().path), "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)
    assert {tuple(one) for one in listed} == {("finding", "step", "detail")}
    [one] = [one for one in listed if one["finding"] == "no_signal"]
    assert one["step"] == 1 and job.samples(10)[0]["origin"] in one["detail"]
    assert "brevity" not in one["detail"]

    assert main(["status", str(job.run().path)]) == 0
    said = capsys.readouterr().out
    assert "warning: no_signal, from step 1" in said and "finds: no_signal" in said


def test_too_low_a_limit_is_truncation(job):
    job.train()
    cut = next(line for line in job.samples(3) if line["finish_reason"] == "length")
    assert (one := found(job)["truncation"]).step == 1
    assert f"group {cut['group']} ({cut['origin']})" in one.detail
    assert "at a limit of 8 tokens" in one.detail


def test_a_huge_reward_is_a_gradient_spike_at_its_step_and_row(job):
    def unbounded(completions, trainer_state):
        scores = brevity(completions)
        return [*scores[:-1], 50] if trainer_state.global_step == 4 else scores

    job.train(rewards=[unbounded], algorithm__scale="none", train__steps=7)
    assert (one := found(job)["gradient_spike"]).step == 5
    assert f"see group 1 ({job.samples(5)[-1]['origin']})" in one.detail
    assert "algorithm.scale=group" in one.detail


def test_too_high_a_rate_collapses_the_entropy(job):
    def sevens(completions):
        return [sum(map(text.count, "789")) for text in completions]

    metrics = job.train(rewards=[sevens], train__steps=30, train__learning_rate=3e-2).metrics
    fell = next(m["step"] for m in metrics if m["entropy"] < metrics[0]["entropy"] / 4)
    assert found(job)["entropy_collapse"].step == fell


def test_a_slow_reward_function_is_named(job):
    slowness = Slowness()

    def grader(completions, trainer_state):
        slowness.step = trainer_state.global_step - 1
        slowness.wait()
        return brevity(completions)

    metrics = job.train(rewards=[brevity, grader], train__steps=7).metrics
    assert "grader (" in found(job)["slow_rewards"].detail
    assert metrics[-1]["time/rewards/grader"] > 10 * metrics[-1]["time/rewards/brevity"]


@pytest.mark.extra
def test_stale_samples_under_a_high_rate_are_a_logprob_gap(job):
    job.edit(rollout={"slice_tokens": 2, "max_staleness": 3}, train={"steps": 6})
    job.train(train__learning_rate=3e-2)
    job.train("gentle", train__learning_rate=1e-5)
    assert "Lower rollout.max_staleness" in found(job)["logprob_gap"].detail
    assert "logprob_gap" not in found(job, "gentle")


@pytest.mark.extra
def test_a_run_with_room_has_no_fault_but_waits_for_its_longest_completions(job):
    job.edit(rollout={"max_new_tokens": 512, "prompts_per_step": 4, "group_size": 8})
    job.train(train__steps=6, train__learning_rate=1e-4, run__keep_groups=1)
    longest = max(job.run().samples(6), key=lambda line: line["length"])
    assert f"see group {longest['group']} (" in found(job)["long_tail"].detail
    assert not FAULTS & found(job).keys()


@pytest.mark.extra
def test_a_slow_environment_is_slow_tools(job):
    slowness = Slowness()

    class Slow(grpojax.Environment):
        def step(self, message):
            slowness.wait()

    def reward(completions, trainer_state):
        slowness.step = trainer_state.global_step
        return [len(str(one)) for one in completions]

    job.edit(rollout={"max_new_tokens": 256}, train={"steps": 7, "microbatch_tokens": 512})
    grpojax.train(job.file, rewards=[reward], environment_factory=Slow)
    assert "rollout.lockstep=false" in found(job)["slow_tools"].detail
    assert "slow_rewards" not in found(job)


@pytest.mark.extra
def test_an_engine_of_its_own_without_staleness_leaves_devices_idle(job):
    job.train(rollout__layout="separate")
    assert "rollout.max_staleness=1" in found(job)["idle_devices"].detail


@pytest.mark.usefixtures("stand_ins")
def test_status_has_the_warnings_from_before_the_folder_was_made(job, capsys):
    job.train(data__validation=str(job.folder / "rows.jsonl"))
    capsys.readouterr()
    assert main(["status", str(job.run().path)]) == 0
    assert capsys.readouterr().out.count("warning: data.validation: 7 of 7 rows") == 1


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_older_runs_are_explained_as_far_as_their_logs_go(tmp_path, name):
    with tarfile.open(ROOT / f"tests/fixtures/{name}.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    run = RunFolder.open(tmp_path / "run")
    last = run.records("metrics.jsonl")[-1] | {"completions/clipped_ratio": 0.75}
    steps = [last | {"step": n} for n in (8, 9, last["step"])]
    run.write("metrics.jsonl", "".join(json.dumps(one) + "\n" for one in steps).encode())
    by_name = {one.finding: one.detail for one in explain(run)}
    assert "The reward digits" in by_name["no_signal"] and "(row " in by_name["truncation"]


def faults_of(**curves):
    """Judge 1,000 steps, each figure of which is a function of the step."""
    config = load({"model": {"name": "m"}, "data": {"train": "d"}, "rewards": ["math"]})
    named = {name.replace("__", "/"): curve for name, curve in curves.items()}
    steps = [{"step": n} | {x: curve(n) for x, curve in named.items()} for n in range(1, 1001)]
    return [one[:2] for find in findings.FAULTS for one in find(Logs(config, steps))]


def test_what_a_long_healthy_run_does_is_no_fault():
    assert not faults_of(
        entropy=lambda n: 0.1 + 0.5 * 0.99**n,
        frac_reward_zero_std=lambda n: 1 if n % 50 == 0 else 0.3 + n / 2000,
        grad_norm=lambda n: 0 if n % 50 == 0 else (1 + n % 3) * 1.004**n,
        completions__clipped_ratio=lambda n: 0.6 if n < 100 else 0.05,
        sampling__logprob_gap=lambda n: 0.3 if n == 500 else 0.02,
        rewards__math__mean=lambda n: n / 2000,
        rewards__format__mean=lambda n: min(n / 40, 1),
    )


def test_a_long_run_that_goes_wrong_is_told_where_each_fault_began():
    assert faults_of(
        frac_reward_zero_std=lambda n: 1 if n >= 720 else 0.4,
        completions__clipped_ratio=lambda n: 0.9 if n >= 710 or n < 50 else 0.05,
        entropy=lambda n: 0.01 if n >= 700 else 0.5,
        sampling__logprob_gap=lambda n: 0.14 if 600 <= n < 700 else 0.02,
        grad_norm=lambda n: 9 if n in (650, 660) else 0.2,
    ) == [
        ("no_signal", 720),
        ("truncation", 710),
        ("entropy_collapse", 700),
        ("logprob_gap", 600),
        ("gradient_spike", 650),
    ]
