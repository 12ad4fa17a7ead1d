import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from grpojax import Refusal, RunFailure
from grpojax.rewards.builtin import BUILT_IN
from grpojax.worker.process import Worker
from tests.rewards.conftest import IDS, ROW, TEXTS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("accuracy_reward", None),
        ("reasoning_accuracy_reward", None),
        ("think_format_reward", None),
        ("get_cosine_scaled_reward", {"max_len": 10}),
        ("get_repetition_penalty_reward", {"ngram_size": 2}),
        ("get_soft_overlong_punishment", {"max_completion_len": 7, "soft_punish_cache": 3}),
    ],
)
def test_trls_own_functions_give_what_they_give_when_called_directly(score, name, args):
    import trl.rewards

    function = getattr(trl.rewards, name)(**args) if args else getattr(trl.rewards, name)
    messages = [[{"role": "assistant", "content": text}] for text in TEXTS]
    wanted = function(
        completions=messages,
        solution=[ROW["solution"]] * 2,
        completion_ids=[list(ids) for ids in IDS],
    )
    completions, _ = score(
        {"function": f"trl.rewards:{name}", "args": args or {}, "factory": bool(args)}
    )
    assert [c.reward for c in completions] == wanted
    assert len(set(wanted)) == 2


def test_weights_none_columns_and_logging(score):
    def first(completions, level, trainer_state, log_metric, log_extra, bonus):
        log_metric("seen", trainer_state.global_step / trainer_state.max_steps)
        log_extra("said", completions)
        return [level[0] + bonus, None, None]

    entries = {"function": first, "weight": 2, "args": {"bonus": 1}}, lambda **_: [0.5, 1, None]
    completions, metrics = score(*entries, row={"prompt": "?", "level": 3}, texts=["a", "b", "c"])
    assert [c.reward for c in completions] == [8.5, 1, None]
    assert (completions[1].rewards, completions[1].extras) == (
        {"own": None, "own_2": 1},
        {"said": "b"},
    )
    assert metrics == {"seen": 4 / 9}


def test_async_functions_and_calls_run_side_by_side(score):
    everyone = asyncio.Barrier(3)

    async def batch(completions):
        await everyone.wait()
        return [1, 2]

    async def single(solution_str):
        await everyone.wait()
        return {"score": 10, "chars": len(solution_str)}

    completions, _ = score(*({"function": f, "timeout_seconds": 20} for f in (batch, single)))
    assert [(c.reward, c.extras["chars"]) for c in completions] == [(11, 29), (12, 9)]


SIGNAL_CHECKER = """
import os, signal, time
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    def ring(*_): raise TimeoutError
    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    try:
        time.sleep(999 if solution_str == "hard" else 0.06)
        score = 1
    except TimeoutError:
        score = -1
    signal.setitimer(signal.ITIMER_REAL, 0)
    return {"score": score, "pid": os.getpid()}

def stuck(solution_str):
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    time.sleep(999)
"""


@pytest.mark.slow
def test_a_slow_checker_runs_where_its_config_says_and_keeps_its_own_timeout(score, tmp_path):
    (tmp_path / "own.py").write_text(SIGNAL_CHECKER)
    for workers, processes in (("auto", 0), (2, 2)):
        entry = {"function": f"{tmp_path}/own.py:compute_score", "workers": workers}
        completions, _ = score(entry, texts=["easy", "easy", "hard"] * 2)
        assert [c.reward for c in completions] == [1, 1, -1] * 2
        assert len({c.extras["pid"] for c in completions} - {os.getpid()}) == processes
    with pytest.raises(RunFailure, match="deadline"):
        score({"function": f"{tmp_path}/own.py:stuck", "workers": 1, "timeout_seconds": 3})


@pytest.mark.slow
def test_math_times_out_and_counts_it_off_the_main_thread_too(score):
    with ThreadPoolExecutor() as threads:
        texts = [r"\boxed{9^{9^{9^{9}}}}", *TEXTS]
        completions, metrics = threads.submit(
            score, "math", lambda completions: [0] * 3, texts=texts
        ).result()
    assert ([c.reward for c in completions], metrics) == ([0, 1, 0], {"rewards/math/timeouts": 1})


@pytest.mark.slow
def test_math_loses_no_score_while_its_process_waits_for_a_core(score, monkeypatch):
    send = Worker.send

    def held_up(worker, method, *rest, **named):
        if method == "score":
            os.kill(worker.pid, signal.SIGSTOP)
            threading.Timer(3, os.kill, [worker.pid, signal.SIGCONT]).start()
        send(worker, method, *rest, **named)

    monkeypatch.setattr(Worker, "send", held_up)
    monkeypatch.setitem(BUILT_IN, "math", replace(BUILT_IN["math"], call_seconds=2))
    completions, metrics = score("math", texts=TEXTS[:1])
    assert (completions[0].reward, metrics) == (1, {"rewards/math/timeouts": 0})


def test_a_function_that_fails_on_a_row_names_it(score):
    with pytest.raises(RunFailure, match=r"ZeroDivisionError.*\nThe row is rows, row 1"):
        score(lambda solution_str: 1 / 0)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"function": lambda completions: [0, 0], "workers": 2}, "passed from Python"),
        ({"function": "math", "workers": 0}, "processes that can be killed"),
        ("gsm9k", "not built in"),
        ("absent.py:f", "does not exist"),
        ("json:absent", "has no function"),
        (lambda completions, answers: 0, "needs 'answers'"),
        ("regex", "needs 'pattern'"),
        ({"function": "regex", "args": {"pattern": "("}}, "cannot use the args"),
        ({"function": "length", "args": {"goal": 3}}, "no argument 'goal'"),
        ("choice", "rows, row 1: the choice reward cannot use the answer"),
    ],
)
def test_a_function_that_cannot_work_is_refused(score, entry, message):
    with pytest.raises(Refusal, match=message):
        score(entry)


def test_verls_parquet_trains_with_its_function_and_no_field_settings(job, data_folder):
    (job.folder / "scoring.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    assert data_source == 'openai/gsm8k' and extra_info['answer'].replace(',', "
        "'').endswith(ground_truth)\n    return "
        "{'score': len(solution_str), 'acc': ground_truth in solution_str}\n"
    )
    keys = {"data__train": data_folder / "verl/gsm8k_test.parquet", "train__steps": 1}
    [metrics] = job.train(rewards=[f"{job.folder}/scoring.py:compute_score"], **keys).metrics
    assert metrics["reward"] == metrics["rewards/compute_score/mean"] > metrics["acc"] >= 0
    assert job.run().read("proof.json")["train_rows"] == 1319


@pytest.mark.parametrize("answer", ["1234,5", "0,125", "1.234,50"])
def test_an_answer_with_a_decimal_comma_is_refused_not_misread(score, answer):
    assert score("gsm8k", row={"prompt": "?", "answer": "1,250"}, texts=["1250"])[0][0].reward == 1
    with pytest.raises(Refusal, match="decimals take a point"):
        score("gsm8k", row={"prompt": "?", "answer": answer})
