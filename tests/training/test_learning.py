import statistics
import time

import numpy as np
import pytest

from grpojax import RunFailure
from grpojax.algorithms.algorithm import Algorithm
from grpojax.config.presets import PRESETS
from grpojax.learner.learner import Learner
from tests.tiny import Job

pytestmark = pytest.mark.slow


def gain(result):
    rewards = [record["reward"] for record in result.metrics]
    return statistics.mean(rewards[-5:]) - statistics.mean(rewards[:5])


@pytest.mark.parametrize("name", sorted(PRESETS.keys() - {"sft", "dpo", "reward_model", "distill"}))
def test_every_preset_that_has_rewards_raises_them(models, tmp_path, name):
    job = Job(models("ouro" if name == "rltt" else "llama"), tmp_path)
    keys = {"algorithm__kl_coef": 0.01} if name == "ppo" else {}
    assert (
        gain(
            job.train(
                algorithm__name=name,
                train__steps=30,
                rollout__group_size=8,
                train__learning_rate=2e-3,
                **keys,
            )
        )
        > 0.3
    )


def test_nothing_compiles_after_the_second_step_whatever_the_lengths(job):
    rows = [{"prompt": "7" * int(n)} for n in np.random.default_rng(0).integers(1, 120, 100)]
    keys = {"max_new_tokens": 48, "group_size": 8}
    metrics = job.train(
        data__train=rows,
        rollout=keys,
        train__steps=50,
        train__learning_rate=1e-5,
        algorithm__kl_coef=0.1,
    ).metrics
    assert len({record["tokens/computed"] for record in metrics}) > 1
    assert metrics[0]["compiles"] > 0
    assert [record["compiles"] for record in metrics[2:]] == [0] * 48
    assert max(record["sampling/logprob_gap"] for record in metrics) < 1e-5


PATTERNS = {
    "a": [0, 0, 0, 0],
    "b": [1, 0, 0, 0],
    "c": [1, 1, 1, 1],
    "d": [1, 1, 1, 0],
    "e": [1, 1, 0, 0],
}
DYNAMIC = {"name": "rloo", "dynamic_sampling": True}


def patterned(prompts):
    return [PATTERNS[prompt][index % 4] for index, prompt in enumerate(prompts)]


def train_on(job, prompts, **keys):
    rows = {"train": [{"prompt": prompt} for prompt in prompts], "shuffle": False}
    return job.train(rewards=[patterned], data=rows, rollout__prompts_per_step=3, **keys)


def test_dynamic_sampling_keeps_and_replaces_groups_whole(job, monkeypatch):
    reached, credit = [], Algorithm.credit

    def spy(self, groups):
        reached.append([[c.reward for c in group.episodes] for group in groups])
        return credit(self, groups)

    monkeypatch.setattr(Algorithm, "credit", spy)
    first, _ = train_on(job, "abcdebeee", algorithm=DYNAMIC, train__steps=2).metrics
    assert reached == [[PATTERNS[name] for name in "bde"], [PATTERNS["e"]] * 3]
    assert [
        first[f"sampling/{name}"] for name in ("rounds", "dropped_groups", "surplus_groups")
    ] == [2, 2, 1]
    assert [s["advantage"] for s in job.samples(1)[:4]] == pytest.approx(
        [1, -1 / 3, -1 / 3, -1 / 3]
    )
    assert (
        len({tuple(s["completion_ids"]) for s in job.samples(2)}) > 9
    )  # One prompt, three groups.


def test_dynamic_sampling_trains_on_what_it_has_and_stops_on_nothing(job, capsys):
    with pytest.raises(RunFailure, match="no group with differing rewards"):
        train_on(job, "aabaaa" + "c" * 6, algorithm=DYNAMIC | {"max_sampling_rounds": 2})
    assert "only 1 of 3 groups" in capsys.readouterr().err
    assert (len(job.samples(1)), job.run().saved_steps()) == (4, [1])


def test_your_own_advantage_and_loss_can_restate_the_built_in_ones(job):
    (job.folder / "own.py").write_text(
        "from grpojax.advantages import leave_one_out_advantages as advantage\n"
        "def loss(logprobs, old_logprobs, advantages):\n"
        "    return -advantages * logprobs\n"
    )
    own = {key: f"{job.folder}/own.py:{key}" for key in ("advantage", "loss")}
    ours = job.train(algorithm=own).metrics
    built_in = job.train("other", algorithm__name="rloo").metrics
    assert [m["grad_norm"] for m in ours] == pytest.approx(
        [m["grad_norm"] for m in built_in], rel=1e-4
    )
    assert ours[0]["loss"] != pytest.approx(built_in[0]["loss"])


@pytest.mark.extra
def test_ppo_with_4_bit_lora_on_36_layers_changes_all_506_tensors_and_no_other(
    models, tmp_path, request, monkeypatch
):
    from grpojax.models.unloading import fingerprints

    rows, frozen, update = request.config.getoption("--ppo-rows"), [], Learner.forward_backward

    def spy(self, *arguments):
        frozen[:] = frozen or [fingerprints(self.architecture, self.frozen), self]
        return update(self, *arguments)

    monkeypatch.setattr(Learner, "forward_backward", spy)
    job = Job(
        models("qwen3", num_hidden_layers=36, hidden_size=32, intermediate_size=64, head_dim=8),
        tmp_path,
    )
    data = {"train": {"task": "arithmetic", "rows": rows + rows // 9}, "validation": rows // 9}
    model = {"lora": {"rank": 2}, "quantize": "nf4"}
    job.train(data=data, model=model, algorithm__name="ppo", train__epochs=2, rollout__group_size=1)
    proof = job.run().read("proof.json")
    assert [
        proof[key] for key in ("planned_steps", "completed_steps", "log_records", "train_rows")
    ] == [rows] * 4
    assert [proof[key] for key in ("validation_rows", "trainable_tensors", "changed_tensors")] == [
        rows // 9,
        506,
        506,
    ]
    assert fingerprints(frozen[1].architecture, frozen[1].frozen) == frozen[0]


def test_the_terminal_and_the_status_name_each_phase_and_the_eta_leaves_out_compiling(job, capsys):
    seen = []

    def waits_for_the_status(completions):
        while (phase := job.run().read("status.json")["phase"]) not in ("validating", "scoring"):
            time.sleep(0.05)
        seen.append(phase)
        return [len(text) for text in completions]

    reward = {"function": waits_for_the_status, "timeout_seconds": 60}
    keys = {"data__validation": 1, "rollout__max_new_tokens": 61, "train__steps": 101}
    [first] = job.train(rewards=[reward], run__stop_after=1, **keys).metrics
    said = capsys.readouterr().out.splitlines()
    assert {"loading the model", "validating", "sampling", "compiling 1 of 3"} <= set(said)
    assert "compiling 3 of 3" not in said and seen[0] == "validating"
    assert first["time/compile"] > 0
    assert first["eta_seconds"] == pytest.approx(100 * (first["step_time"] - first["time/compile"]))
