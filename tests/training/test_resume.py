import copy
import functools
import json
import os
import shutil
import signal
import time

import pytest

from grpojax import Refusal
from grpojax.cli.main import main
from grpojax.training import differences
from grpojax.training.differences import Change
from tests.conftest import ROOT
from tests.numpy_learner import PROGRAM, stand_in
from tests.tiny import (
    assert_close,
    finish,
    flip_a_bit,
    grpojax_command,
    is_alive,
    largest_file,
)

pytestmark = pytest.mark.slow
LORA = {"model__lora": {"rank": 4}}


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.communicate(
            timeout=5
        )
        time.sleep(0.02)


def logged_steps(job, name="run"):
    return [record["step"] for record in job.run(name).records("metrics.jsonl")]


@pytest.mark.parametrize("layout", [pytest.param("inline", marks=pytest.mark.extra), "separate"])
def test_three_steps_equal_two_a_new_process_and_one_more(job, layout):
    words = job.file, f"run.dir={job.folder}/other", f"rollout.layout={layout}"
    finish(grpojax_command(*words, program=[ROOT / "scripts/train.py"]))
    finish(job.start("run", f"rollout.layout={layout}", "run.stop_after=2"))
    assert job.run().read("proof.json")["status"] == "stopped"
    assert "Resuming after step 2" in finish(job.start("run", f"rollout.layout={layout}"))
    assert job.difference() is None
    assert job.arrays()["adam/count"] == 3
    assert [job.samples(step) for step in (1, 2, 3)] == [
        job.samples(step, "other") for step in (1, 2, 3)
    ]
    assert job.broken_link() is None


@pytest.mark.parametrize(
    "keys",
    [
        {"algorithm__kl_coef": 0.5, "train__schedule": "cosine", "train__warmup_steps": 1},
        {"algorithm__name": "ppo", "model__quantize": "nf4", "algorithm__kl_horizon": 10, **LORA},
        {"algorithm__name": "dapo", "rollout__group_size": 2, **LORA},
        pytest.param(
            {"rollout__max_staleness": 1, "algorithm__dynamic_sampling": True},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["kl", "ppo nf4", "dapo lora", "stale"],
)
def test_resume_is_exact_mid_epoch_and_past_its_edge(job, keys):
    unbroken = job.train("other", train__steps=5, **keys)
    for step in (2, 5):
        resumed = job.train(train__steps=5, run__stop_after=step, **keys)
    assert job.difference() is None
    for name in ("kl", "kl_coef", "reward", "sampling/rounds"):
        assert [m.get(name) for m in resumed.metrics] == [m.get(name) for m in unbroken.metrics]
    versions = [job.samples(step)[0]["policy_version"] for step in range(1, 6)]
    assert versions == ([0, 0, 1, 2, 3] if "rollout__max_staleness" in keys else [0, 1, 2, 3, 4])


def test_a_finished_run_says_so_and_more_steps_extend_it(job, capsys):
    job.train(train__steps=2)
    chain = (job.folder / "run/chain.jsonl").read_bytes()
    assert job.train(train__steps=2).status == "finished"
    assert "already finished" in capsys.readouterr().out
    assert (job.folder / "run/chain.jsonl").read_bytes() == chain
    job.train(checkpoint__every_steps=1)
    job.train("other")
    assert job.difference() is None


def test_other_settings_are_refused_with_the_difference_and_nothing_is_touched(job, models):
    def contents():
        return {
            path: path.read_bytes() for path in (job.folder / "run").rglob("*") if path.is_file()
        }

    job.train(train__schedule="linear", run__stop_after=1)
    before, rows = contents(), job.folder / "other.jsonl"
    rows.write_text((job.folder / "rows.jsonl").read_text().replace('"answer": 2}', '"answer": 3}'))
    for keys, message in [
        ({"algorithm__clip_high": 0.3}, "algorithm.clip_high: 0.2 → 0.3"),
        ({"model__name": models("qwen2")}, "the model's files"),
        ({"data__train": rows}, "the training data"),
        ({"train__steps": 9}, "3 → 9, which would reshape"),
        (LORA, "model.lora"),
    ]:
        with pytest.raises(Refusal, match=message):
            job.train(train__schedule="linear", **keys)
    assert contents() == before


def test_a_flipped_bit_sets_the_checkpoint_aside_and_the_run_ends_the_same(job, capsys):
    job.train("other")
    job.train(run__stop_after=2, checkpoint__every_steps=1)
    flip_a_bit(largest_file(job.run().checkpoint(2)))
    job.train()
    assert "step 2 is damaged" in capsys.readouterr().err
    aside = job.folder / "run/set_aside/start_2"
    assert (aside / "checkpoints/2").is_dir() and (aside / "samples/step_000002.jsonl").exists()
    assert json.loads((aside / "metrics.jsonl").read_text())["step"] == 2
    assert (logged_steps(job), job.difference(), job.broken_link()) == ([1, 2, 3], None, None)


def test_a_start_rebuilds_final_files(job):
    job.train(data__validation=2)
    proof = job.run().read("proof.json")
    (job.folder / "run/proof.json").unlink()
    shutil.rmtree(job.folder / "run/fingerprints")
    assert [record["step"] for record in job.train(data__validation=2).validation] == [0, 3]
    assert job.run().read("proof.json") | {"chain_head": ""} == proof | {"chain_head": ""}
    assert job.broken_link() is None


def test_a_fork_goes_on_with_other_settings(job):
    job.train(checkpoint__every_steps=1)
    job.train("other", run__resume_from=job.run().checkpoint(2), train__learning_rate=0.5)
    assert (logged_steps(job, "other"), job.broken_link("other")) == ([3], None)
    assert job.samples(3, "other") == job.samples(3)
    assert (
        job.run("other").read("proof.json")["after_hash"]
        != job.run().read("proof.json")["after_hash"]
    )
    with pytest.raises(Refusal, match="another model"):
        job.train("third", run__resume_from=job.run().checkpoint(2), **LORA)


def test_a_checkpoint_of_eight_devices_resumes_on_two_and_on_one(job):
    keys = {"train__epsilon": 1e-4}
    job.train("other", **keys)
    job.train(run__stop_after=1, train__mesh={"fsdp": 4, "tensor": 2}, **keys)
    for devices, step in ((2, 2), (1, 3)):
        words = "train.mesh.fsdp=auto", "train.epsilon=1e-4", f"run.stop_after={step}"
        assert f"trainer {devices} × 1" in finish(job.start("run", *words, devices=devices))
    assert_close(job.arrays(), job.arrays("other"), 1e-3)


def test_validation_does_not_change_the_trajectory_and_scores_every_row(job):
    job.train("other")
    seen = []

    def digits(completions, prompts, trainer_state):
        seen.extend(prompts * (trainer_state.global_step == 3))
        return [sum(letter.isdigit() for letter in text) / 8 for text in completions]

    rows = [{"prompt": "1" * n, "data_source": "ab"[n % 2]} for n in range(1, 90, 9)]
    result = job.train(
        rewards=[digits], data__validation=rows, validation={"every_steps": 2, "temperature": 1}
    )
    assert job.difference() is None
    assert seen == [row["prompt"] for row in rows]
    assert [record["step"] for record in result.validation] == [0, 2, 3]
    last = result.validation[-1]
    assert last["validation/reward"] == pytest.approx(
        (last["validation/a/reward"] + last["validation/b/reward"]) / 2
    )


def test_the_best_and_the_latest_are_kept(job):
    def scripted(solution_str, extra_info):
        return {"score": len(solution_str), "merit": next(merits) if extra_info else 0}

    merits = iter([9, 1, 5, 2, 5, 3, 0])
    keys = {"keep_latest": 1, "keep_best": 1, "metric": "validation/merit"}
    rows = [{"prompt": "1", "extra_info": {"held": True}}]
    job.train(
        rewards=[scripted],
        train__steps=6,
        data__validation=rows,
        validation__every_steps=1,
        checkpoint=keys,
    )
    assert job.run().saved_steps() == [4, 6]
    assert job.broken_link() is None


@pytest.mark.parametrize(
    ("number", "is_real"), [(signal.SIGTERM, True), (signal.SIGINT, False), (signal.SIGUSR1, False)]
)
def test_a_signal_abandons_the_step_and_saves_the_last_whole_one(job, monkeypatch, number, is_real):
    options = {}
    if not is_real:
        stand_in(monkeypatch.setattr)
        options["program"] = PROGRAM
    hang = "import os, time\n" + (job.folder / "rewards.py").read_text().replace(
        "    return",
        "    if kwargs['trainer_state'].global_step == 2 and 'HANG' in os.environ:\n        "
        "open(os.environ['HANG'], 'w'), time.sleep(999)\n    return",
    )
    (job.folder / "rewards.py").write_text(hang)
    process = job.start(env={"HANG": str(job.folder / "hanging")}, **options)
    wait_for((job.folder / "hanging").exists, process)
    with pytest.raises(Refusal, match=f"process {process.pid}"):
        job.train()
    process.send_signal(number)
    finish(process, 128 + number)
    assert job.run().saved_steps() == [2]
    job.train()
    job.train("other")
    assert job.difference() is None


def test_the_time_limit_saves_and_asks_for_another_start(job, monkeypatch):
    stand_in(monkeypatch.setattr)

    def slow(completions, trainer_state):
        time.sleep(999 if trainer_state.global_step == 3 else 0)
        return list(range(len(completions)))

    job.train(rewards=[slow], run__stop_after=1, train__steps=9)
    result = job.train(rewards=[slow], run__time_limit_minutes=0.15, train__steps=9)
    assert (result.status, result.exit_status) == ("interrupted", 75)
    assert job.run().saved_steps()[-1] == result.step == logged_steps(job)[-1]


def test_a_killed_trainer_leaves_no_worker_and_no_lock(job, capsys):
    process = job.start("run", "rollout.layout=separate", "train.steps=9999")
    wait_for(lambda: job.run().read("status.json").get("step"), process)
    [worker] = job.run().read("status.json")["worker_pids"]
    os.kill(worker, signal.SIGSTOP)
    process.kill()
    finish(process, -9)
    deadline = time.monotonic() + 30
    while is_alive(worker):
        assert time.monotonic() < deadline
    assert main(["status", str(job.folder / "run")]) == 0
    assert "the process is gone" in capsys.readouterr().out
    assert job.train().status == "finished"


def test_taking_turns_with_offload_changes_nothing(job):
    keys = {"algorithm__kl_coef": 0.5, "data__validation": 2, **LORA}
    job.train(rollout={"layout": "resident", "offload": True}, **keys)
    job.train("other", rollout__layout="separate", **keys)
    assert job.difference() is None


def test_a_key_that_the_stored_run_lacks_counts_as_its_default(job):
    job.train(train__steps=1)
    [start] = job.run().manifest()["starts"]
    older, changed = copy.deepcopy(start), copy.deepcopy(start)
    del older["config"]["algorithm"]["entropy_coef"]
    changed["config"]["algorithm"]["entropy_coef"] = 0.1
    assert differences.differences(older, start) == []
    assert differences.differences(older, changed) == [
        (Change.ENTROPY, "algorithm.entropy_coef: 0.0 → 0.1")
    ]


def test_any_list_of_sections_is_compared(job, monkeypatch):
    job.train(train__steps=1)
    [start] = job.run().manifest()["starts"]
    monkeypatch.setattr(differences, "_SECTIONS", differences._SECTIONS | {"teachers"})
    later = start | {"config": start["config"] | {"teachers": [{"model": "big"}]}}
    assert differences.differences(start, later) == [
        (Change.OTHER, "teachers: None → [{'model': 'big'}]")
    ]


def test_a_difference_says_what_it_is_of(job):
    job.train(train__steps=1, **LORA)
    [start] = job.run().manifest()["starts"]
    for path, value, wanted in [
        ("config.algorithm.kl_coef", 0.3, Change.KL),
        ("config.model.lora.rank", 2, Change.ADAPTERS),
        ("config.model.lora", None, Change.ADAPTERS),
        ("config.callbacks", ["own.py:stop"], Change.CALLBACKS),
        ("hashes.model", {"/other/config.json": "0"}, Change.MODEL),
        ("hashes.teacher", {"/other/config.json": "0"}, Change.OTHER),
        ("hashes.rows", "0", Change.ROWS),
        ("hashes.prompts", "0", Change.TOKENS),
        ("stop_ids", [7], Change.TOKENS),
        ("weights", {"sums": 1.0}, Change.MIXTURE),
    ]:
        *sections, key = path.split(".")
        changed = copy.deepcopy(start)
        functools.reduce(dict.get, sections, changed)[key] = value
        assert [one.change for one in differences.differences(start, changed)] == [wanted], path
