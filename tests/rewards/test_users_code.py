"""Reward code as people write it: none of it may harm the run, or end it without a word."""

import asyncio
import json
import multiprocessing
import os
import signal
import sys
import time

import pytest

from grpojax import RunFailure
from grpojax.cli.main import main
from grpojax.records.folder import RunFolder
from grpojax.runtime import own_code
from grpojax.runtime.hosts import ALONE
from grpojax.training.stopping import Stopping
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.mark.parametrize("name", ["grading/sums/rules.py:half", "grading.sums.rules:half"])
def test_a_reward_may_import_from_its_package(name, tmp_path, monkeypatch, capsys):
    (tmp_path / "grading/sums").mkdir(parents=True)
    (tmp_path / "grading/__init__.py").write_text("ONE = 1\n")
    (tmp_path / "grading/sums/__init__.py").write_text("")
    (tmp_path / "grading/sums/parts.py").write_text("from .. import ONE\nHALF = ONE / 2\n")
    (tmp_path / "grading/sums/rules.py").write_text(
        "from .parts import HALF\ndef half(completions): return [HALF]\n"
    )
    (tmp_path / "rows.jsonl").write_text('{"completion": "a"}')
    monkeypatch.chdir(tmp_path)
    assert main(["score", "rows.jsonl", "--reward", name]) == 0
    assert json.loads(capsys.readouterr().out) == {"reward": 0.5}


def test_verls_batch_signature(score):
    def batch(data_sources, solution_strs, ground_truths, extra_infos):
        assert (data_sources, extra_infos) == (["s", "s"], [{}, {}])
        return [
            {"score": text == truth, "n": 2}
            for text, truth in zip(solution_strs, ground_truths, strict=True)
        ]

    row = {"prompt": "?", "data_source": "s", "reward_model": {"ground_truth": "b"}}
    completions, _ = score(batch, row=row, texts=["a", "b"])
    assert [(c.reward, c.extras) for c in completions] == [(0, {"n": 2}), (1, {"n": 2})]


def test_the_epoch_counts_the_rows_of_the_steps_done(job):
    epochs = []
    job.train(
        rewards=[lambda completions, trainer_state: epochs.append(trainer_state.epoch) or [0] * 8]
    )
    assert epochs == pytest.approx([0, 2 / 7, 4 / 7])


def test_a_function_that_wants_messages_is_told_how_to_get_them(score):
    def content(prompts, completions):
        return [
            len(p[0]["content"] + c[0]["content"])
            for p, c in zip(prompts, completions, strict=True)
        ]

    with pytest.raises(RunFailure, match="as_messages: true"):
        score(content, row={"prompt": "?"})
    entry = {"function": content, "as_messages": True}
    assert score(entry, row={"prompt": "?"}, texts=["ab"])[0][0].reward == 3


def test_what_a_function_changes_in_its_arguments_does_not_last(score):
    def judge(prompts, completions, seen):
        for prompt, completion in zip(prompts, completions, strict=True):
            prompt += completion
        return [len(prompt) for prompt in prompts]

    def taker(solution_str, extra_info, seen):
        seen.append(1)
        return extra_info["tests"].pop() * len(seen)

    row = {"prompt": [{"role": "user", "content": "?"}], "extra_info": {"tests": [1, 5]}}
    entries = [{"function": f, "args": {"seen": []}} for f in (judge, taker, judge)]
    completions, _ = score(*entries, row=row)
    assert [list(c.rewards.values()) for c in completions] == [[2, 5, 2]] * 2


@pytest.mark.parametrize("error", [asyncio.CancelledError, SystemExit, GeneratorExit])
def test_any_exception_names_the_function(score, error):
    def plain(completions):
        raise error

    async def waiting(completions):
        raise error

    for function in (plain, waiting):
        with pytest.raises(RunFailure, match=f"function own failed: .*{error.__name__}"):
            score({"function": function, "timeout_seconds": 5})


def test_odd_extras_can_be_logged(score):
    def odd(completions, log_metric, log_extra):
        log_metric(("a", "b"), 1)
        log_extra(7, [10**400, float("inf")])
        return [0, 0]

    completions, metrics = score(odd)
    assert metrics == {"('a', 'b')": 1}
    assert [c.extras for c in completions] == [{"7": str(10**400)}, {"7": None}]


def test_a_fork_can_be_terminated_and_does_not_hold_the_lock(tmp_path):
    folder = RunFolder(tmp_path)
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
    with folder.locked(), Stopping(None, 1, ALONE, 0).listening():
        child.start()
        time.sleep(0.5)
    try:
        with folder.locked():
            child.terminate()
        child.join(20)
        assert child.exitcode == -signal.SIGTERM
    finally:
        child.kill()


def test_a_fork_that_exits_does_not_go_on_as_the_trainer(score):
    def forking(completions):
        if not (pid := os.fork()):
            sys.exit(0)
        return [os.waitpid(pid, 0)[1]] * 2

    assert [c.reward for c in score(forking)[0]] == [0, 0]


UNRULY = """
import multiprocessing, os, subprocess, threading, time
def quits(completions): os._exit(0)
def lingers(completions):
    threading.Thread(target=time.sleep, args=[999]).start()
    multiprocessing.get_context("spawn").Process(target=nap).start()
    return [1]
def nap(): time.sleep(999)
def terminates(completions):
    fork = multiprocessing.get_context("fork").Process(target=nap)
    fork.start(), fork.terminate(), fork.join(9)
    other = subprocess.Popen(["sleep", "9"])
    other.terminate()
    return [fork.exitcode + other.wait()]
"""


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        (["unruly.py:quits"], "ended while the reward function quits was running"),
        (["unruly.py:lingers"], '{"reward": 1.0}\n'),
        (["unruly.py:terminates", "rewards.0.workers=1"], '{"reward": -30.0}'),
    ],
)
@pytest.mark.slow
def test_unruly_functions_leave_a_message_and_no_process(tmp_path, words, wanted):
    (tmp_path / "unruly.py").write_text(UNRULY)
    (tmp_path / "rows.jsonl").write_text('{"completion": "a"}')
    process = tiny.grpojax_command("score", "rows.jsonl", "--reward", *words, cwd=tmp_path)
    output = tiny.finish(process)  # It waits for every process that holds the pipe.
    assert wanted in output and "Traceback" not in output


def test_a_resume_notices_a_changed_local_module(job, capsys):
    (job.folder / "late_helper.py").write_text("K = 3\n")
    (job.folder / "own.py").write_text(
        "def reward(completions):\n    from late_helper import K\n"
        "    return [len(set(text)) % K for text in completions]\n"
    )
    rewards = [f"{job.folder}/own.py:reward"]
    job.train(rewards=rewards, run__stop_after=1)
    (job.folder / "late_helper.py").write_text("K = 4\n")
    assert "late_helper.py differs" in job.broken_link()
    job.train(rewards=rewards, run__stop_after=2)
    assert "files that your functions import changed" in capsys.readouterr().err


def modulo(limits):
    return lambda completions: [len(set(text)) % limits["k"] for text in completions]


def test_a_resume_notices_a_changed_closure_and_not_an_equal_one(job, capsys):
    for step, k in enumerate([3, 3, 4], 1):
        job.train(rewards=[modulo({"k": k})], run__stop_after=step)
        assert ("passed from Python changed" in capsys.readouterr().err) == (k == 4)


def test_a_fingerprint_follows_objects_and_partials():
    from functools import partial

    class Grader:
        def __init__(self, words):
            self.words = words

        def __call__(self, completions):
            return self.words

    for make in (Grader, lambda words: Grader(words).__call__, lambda words: partial(max, words)):
        same, equal, other = (own_code.fingerprint(make(x)) for x in ({"a"}, {"a"}, {"b"}))
        assert same == equal != other
