"""`grpojax.Trainer`: its gradients against PyTorch, and what users do wrong or leave out."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import grpojax
from grpojax import Datum, Refusal, RunFailure
from grpojax.cli.main import main
from grpojax.learner.expert_metrics import MISMATCH
from grpojax.learner.learner import Learner
from grpojax.rollout.sampler import Sampler
from tests import naive, tiny
from tests.conftest import ROOT
from tests.numpy_learner import stand_ins  # noqa: F401
from tests.test_docs import blocks

pytestmark = pytest.mark.slow
on_stand_ins = pytest.mark.usefixtures("stand_ins")
SCRIPT = next(code for kind, code in blocks(ROOT / "docs/own_loop.md") if kind == "python")
GOOD = Datum([5, 6], [7, 8, 9], logprobs=[-4, -4, -4], advantages=1)


def opened(job, name="run", **overrides):
    keys = {key.replace("__", "."): value for key, value in overrides.items()}
    usual = {"run.dir": job.folder / name, "data.max_prompt_tokens": 48}
    return grpojax.Trainer(job.file, overrides=usual | keys)


def take_step(trainer, loss="importance_sampling"):
    asked = [trainer.sample([5, 6, 7 + n], n=4) for n in range(2)]
    for group in asked:  # The second is read with a gradient waiting.
        found = [*group.result(), *trainer.sample("1 + 1?").result()]
        data = [Datum(c.prompt_ids, c.ids, c.logprobs, n - 1.5) for n, c in enumerate(found)]
        trainer.forward_backward(data, loss)
    return trainer.optim_step()


def random_data(model):
    """Ratios lie on both sides of the bounds. One advantage and some weights are 0."""
    draws, data = np.random.default_rng(0), []
    for n, length in enumerate([8, 1, 5, 7, 3, 8]):
        prompt, ids = [5, 6, 7 + n // 2], draws.integers(64, size=length).tolist()
        logprobs = naive.logprobs(model, [(prompt, ids)], 0.7) + draws.normal(0, 0.4, length)
        advantages = draws.normal(size=length) if n % 2 else float(n - 2)
        weights = draws.integers(3, size=length) / 2 if n % 3 else 1.5
        data.append(Datum(prompt, ids, logprobs, advantages, weights))
    return data


def own(logprobs, engine_logprobs, advantages, entropy, reference_logprobs, mask, step):
    gap = ((logprobs - engine_logprobs) * mask).sum() / mask.sum()
    kl = (logprobs - reference_logprobs) ** 2
    return -advantages * jnp.exp(gap) + step * kl - 0.1 * entropy


def in_torch(loss, model, reference, datum, step):
    [log_p], entropy, *_ = naive.forward(model, datum.prompt, datum.completion, 0.7)
    initial = torch.tensor(naive.logprobs(reference, [(datum.prompt, datum.completion)], 0.7))
    engine, a, w = (
        torch.tensor(x).float().expand(len(log_p))
        for x in (datum.logprobs, datum.advantages, datum.weights)
    )
    ratio, gap = (log_p - engine).exp(), (log_p - engine)[w != 0].sum() / max((w != 0).sum(), 1)
    terms = {
        "cross_entropy": -log_p,
        "importance_sampling": -ratio * a,
        "ppo": -torch.minimum(ratio * a, ratio.clamp(0.8, 1.3) * a),
        "cispo": -ratio.clamp(max=1.3).detach() * a * log_p,
        own: -a * gap.exp() + step * (log_p - initial) ** 2 - 0.1 * entropy,
    }
    return (w * terms[loss]).sum()


def test_each_loss_and_their_summed_gradients_match_pytorch(job, models):
    """Each update adds up two calls with different losses, on a mesh of two."""
    model, reference = naive.load(models()), naive.load(models())
    data, adam = random_data(model), torch.optim.AdamW(model.parameters(), 1, eps=1e-4)
    adam.param_groups[0] |= {"weight_decay": 0, "betas": (0.8, 0.9)}
    keys = {"rollout__temperature": 0.7, "algorithm__clip_high": 0.3, "train__mesh": {"fsdp": 2}}
    with opened(job, train__epsilon=1e-4, train__betas=[0.8, 0.9], **keys) as trainer:
        pairs = [("cross_entropy", "ppo"), ("importance_sampling", own), ("cispo", "ppo")]
        for step, losses in enumerate(pairs, 1):
            adam.zero_grad()
            for loss, part in zip(losses, (data[:4], data[2:]), strict=True):
                wanted = sum(in_torch(loss, model, reference, one, step) for one in part)
                wanted.backward()
                found = trainer.forward_backward(part, loss)["loss"]
                assert found == pytest.approx(wanted.item(), rel=1e-4), loss
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
            adam.param_groups[0]["lr"] = 1e-3 * step
            adam.step()
            assert trainer.optim_step(1e-3 * step)["grad_norm"] == pytest.approx(norm, rel=1e-4)
        tokens = [(one.prompt, one.completion) for one in data]
        for name, wanted in {"policy": model, "reference": reference}.items():
            found = np.concatenate(trainer.forward(data, name))
            np.testing.assert_allclose(found, naive.logprobs(wanted, tokens, 0.7), atol=1e-4)
    assert main(["export", str(job.folder / "run"), str(job.folder / "out")]) == 0
    exported, wanted = (dict(x.state_dict()) for x in (naive.load(job.folder / "out"), model))
    torch.testing.assert_close(exported, wanted, atol=2e-5, rtol=0)


def test_the_manuals_script_resumes_bit_for_bit_and_has_the_records(job, monkeypatch, capsys):
    assert len(SCRIPT.splitlines()) < 40
    monkeypatch.chdir(job.folder)
    script = SCRIPT.replace("== [str(answer)]", '> ["5"]')  # A small model gets no sum right.
    for name, ends in {"run": [4], "other": [2, 4]}.items():
        job.edit(run={"dir": name}, data={"max_prompt_tokens": 48})
        (job.folder / "own.yaml").write_text(job.file.read_text())
        for end in ends:
            exec(script.replace("trainer.step, 32", f"trainer.step, {end}"), {})
    proof, steps = job.run().read("proof.json"), job.run().records("metrics.jsonl")
    assert (proof["status"], proof["useful_updates"], proof["unchanged_tensors"]) == (
        "finished",
        4,
        0,
    )
    assert steps[0]["reward"] == np.mean([line["reward"] for line in job.samples(1)]) > 0
    assert all(0 <= step["sampling/logprob_gap"] < 1e-4 for step in steps)
    evaluate = "eval run data.validation=rows.jsonl rewards=[exact]"
    for words in ("compare run other", "verify other", "report other", "status other", evaluate):
        assert main(words.split()) == 0, words
    assert "Finished after step 4" in capsys.readouterr().out


def test_under_top_p_a_datum_brings_its_sets_for_later_steps_too(job):
    with opened(job, rollout__top_p=0.5) as trainer:
        group = trainer.sample([5, 6], n=4).result()
        data = [Datum(c.prompt_ids, c.ids, c.logprobs, advantages=1) for c in group]
        bare, engines = (
            [replace(x, logprobs=None) for x in data],
            [*chain(*(c.logprobs for c in group))],
        )
        assert (np.concatenate(trainer.forward(bare)) < np.array(engines) - 0.1).all()
        for _ in range(2):
            found = trainer.forward_backward(data, "importance_sampling")
            assert found["loss"] == pytest.approx(-len(engines), rel=1e-4)
            trainer.optim_step(0)
        with pytest.raises(Refusal, match=r"rollout\.top_p"):
            trainer.forward_backward([replace(data[0], logprobs=list(group[0].logprobs))], "ppo")


def test_a_loss_goes_by_what_it_computes(job):
    factor, compiles = [1.0], []

    def reads_a_list(logprobs, **_):
        return -factor[0] * logprobs

    with opened(job) as trainer:
        wanted = -trainer.forward([GOOD])[0].sum()
        for factor[0] in (1.0, 1.0, 3.0):
            for loss in (reads_a_list, lambda logprobs, k=factor[0], **_: -k * logprobs):
                found = trainer.forward_backward([Datum(GOOD.prompt, GOOD.completion)], loss)
                assert found["loss"] == pytest.approx(factor[0] * wanted, rel=1e-5)
            compiles.append(trainer.optim_step(0)["compiles"])
        assert compiles[1] == 0
        with pytest.raises(RunFailure, match="not finite"):
            trainer.forward_backward([GOOD], lambda logprobs: logprobs / 0)
            trainer.optim_step()
    assert job.run().read("proof.json")["completed_steps"] == 3


def test_requests_are_batched_and_draws_follow_the_prompt_and_the_seed(job, monkeypatch):
    rounds, finish = [], Sampler.finish
    monkeypatch.setattr(Sampler, "finish", lambda self: rounds.append(finish(self)))

    def ids(*asked):
        return [[c.ids for c in one.result()] for one in asked]

    async def in_a_notebook():
        async def task(n):
            return len(await trainer.sample([5, n], n=n, max_tokens=2))

        trainer = opened(job, rollout__temperature=1e6)  # Only the draws decide.
        assert await asyncio.gather(*map(task, range(1, 12))) == list(range(1, 12))
        assert len(rounds) == 1
        cases = (5, 0), (5, 0), (6, 0), (5, 1)
        a, again, b, c = ids(*(trainer.sample([token], 9, seed=seed) for token, seed in cases))
        assert a == again and len({str(one) for one in (*a, *b, *c)}) == 27
        first, second = ids(trainer.sample([5], 2), trainer.sample([5], 2))
        assert first != second and len(rounds) == 3
        late = trainer.sample([{"role": "user", "content": "12"}], seed=0)
        trainer.forward_backward([], "ppo")
        trainer.optim_step()
        assert len(rounds) == 4
        assert trainer.tokenizer.decode(late.result()[0].prompt_ids).startswith("<|im_start|>u12")
        trainer.save()
        return trainer

    trainer = asyncio.run(in_a_notebook())
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: trainer.sample([5]).result()).result()
    trainer.close()
    assert job.broken_link() is None


@on_stand_ins
def test_bad_input_is_named_and_changes_nothing(job):
    bad_data = {
        r"data\[1\].prompt has 49 tokens, and data.max_prompt_tokens": {"prompt": [5] * 49},
        "prompt must be a list of one or more": {"prompt": []},
        "completion has 9 tokens, and rollout.max_new_tokens": {"completion": [5] * 9},
        "completion must be a list": {"completion": "abc"},
        "the id 64": {"completion": [5, 6, 64]},
        "the id -100": {"completion": [5, 6, -100]},
        "has no logprobs": {"logprobs": None},
        "has no advantages": {"advantages": None},
        r"logprobs has the shape \(2,\)": {"logprobs": [-1, -1]},
        r"weights has the shape \(1,\)": {"weights": [1]},
        "advantages holds a number that is not finite": {"advantages": np.nan},
        "weights holds a number that is not finite": {"weights": [1, 1e39, 1]},
        "reward must be numbers": {"reward": "high"},
    }
    with opened(job, "other") as trainer:
        trainer.forward_backward([GOOD], "ppo")
        trainer.optim_step()
    with opened(job) as trainer:
        with pytest.raises(Refusal, match="no gradient to apply"):
            trainer.optim_step()
        with pytest.raises(Refusal, match="cannot be saved as JSON"):
            trainer.save(state={"seen": {1}})
        trainer.forward_backward([GOOD], "ppo")
        calls = {
            message: lambda keys=keys: trainer.forward_backward(
                [GOOD, replace(GOOD, **keys)], "ppo"
            )
            for message, keys in bad_data.items()
        } | {
            "must be a grpojax.Datum": lambda: trainer.forward([{"prompt": [5]}]),
            "one of .*cispo": lambda: trainer.forward_backward([GOOD], "grpo"),
            "cannot be called": lambda: trainer.forward_backward([GOOD], lambda values: values),
            "depends on other tokens": lambda: trainer.forward_backward(
                [GOOD], lambda logprobs: logprobs - logprobs.mean()
            ),
            r"\[0\] has no logprobs": lambda: trainer.forward_backward(
                [Datum([5], [6])], lambda logprobs, engine_logprobs: logprobs * engine_logprobs
            ),
            "holds no gradient": trainer.save,
            "cannot be negative": lambda: trainer.optim_step(-1),
            r"metrics\['x'\] holds": lambda: trainer.optim_step(metrics={"x": np.inf}),
            "n must be a whole number": lambda: trainer.sample([5], n=0),
            "seed must be a whole number": lambda: trainer.sample([5], seed=0.5),
            "past rollout.max_new_tokens": lambda: trainer.sample([5], max_tokens=9),
            "data.max_prompt_tokens is 48": lambda: trainer.sample("1" * 60),
            "list of messages": lambda: trainer.sample([{"text": 1}]),
            "another run": lambda: opened(job),
        }
        for message, call in calls.items():
            with pytest.raises(Refusal, match=message):
                call()
        trainer.optim_step()
    assert job.difference() is None
    with pytest.raises(Refusal, match="has ended"):
        trainer.sample([5])
    with pytest.raises(Refusal, match=r"algorithm\.kl_coef: grpojax\.Trainer leaves that"):
        opened(job, "third", algorithm__kl_coef=0.1)
    with pytest.raises(Refusal, match=r"algorithm\.objective"):
        opened(job, "third", algorithm__name="reward_model")


@on_stand_ins
def test_a_folder_belongs_to_one_loop_and_the_other_can_fork_it(job, models):
    config = {"model": {"name": str(models())}, "run": {"dir": str(job.folder / "run")}}
    with grpojax.Trainer(config, {"rollout.group_size": 1, "rollout.engine": "jax"}) as trainer:
        take_step(trainer)
    with pytest.raises(Refusal, match=r"holds a run of a script with grpojax\.Trainer"):
        job.train()
    with pytest.raises(Refusal, match="Run its script"):
        grpojax.train(job.folder / "run/config.yaml")
    assert job.train("ours", run__resume_from=job.folder / "run").step == 3
    with pytest.raises(Refusal, match="holds a run of `grpojax train`"):
        opened(job, "ours")
    for _ in range(2):
        with opened(job, "again", run__resume_from=job.folder / "ours") as trainer:
            assert trainer.step == 3
            trainer.save(state={"mine": 1})
    assert [job.broken_link(name) for name in ("run", "ours", "again")] == [None] * 3


@on_stand_ins
@pytest.mark.parametrize(
    ("how", "ending"),
    [
        ("with its state", SystemExit),
        ("with an older state", ZeroDivisionError),
        ("with no state", KeyboardInterrupt),
    ],
)
def test_a_run_that_is_cut_short_resumes_exactly(job, how, ending):
    def script(name, cut=None):
        with opened(job, name, checkpoint__keep_latest=1) as trainer:
            begun, total = trainer.step, trainer.state.get("total", 0)
            for step in range(trainer.step, 5):
                total = step if how == "with no state" else total + step
                trainer.forward_backward([replace(GOOD, advantages=total)], "ppo")
                if step == cut and ending is ZeroDivisionError:
                    raise ending
                if step == cut:
                    os.kill(os.getpid(), signal.SIGTERM if ending is SystemExit else signal.SIGINT)
                take_step(trainer)
                if how == "with its state":
                    trainer.state = {"total": total}
                elif how == "with an older state" and step % 2:
                    trainer.save(state={"total": np.int64(total)})
        return begun

    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(ending):
        script("run", cut=3)
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    proof = job.run().read("proof.json")
    status = "failed" if ending is ZeroDivisionError else "interrupted"
    assert (proof["status"], proof["completed_steps"], job.broken_link()) == (status, 3, None)
    assert (script("run"), script("other")) == (2 if how == "with an older state" else 3, 0)
    assert (job.difference(), job.broken_link()) == (None, None)


@on_stand_ins
def test_state_is_saved_from_step_0_on_and_periods_wait_for_it(job):
    with opened(job) as trainer:
        trainer.save(state={"mine": 0})
        trainer.save()
        with pytest.raises(Refusal, match="saved with another state"):
            trainer.save(state={"mine": 1})
    with opened(job, checkpoint__every_steps=1, checkpoint__keep_latest=9) as trainer:
        assert (trainer.step, trainer.state) == (0, {"mine": 0})
        for step in range(1, 5):
            take_step(trainer)
            if step == 2:
                trainer.state = {"mine": 2}
        trainer.state["mine"] = 4
    assert (job.run().saved_steps(), job.broken_link()) == ([0, 2, 4], None)
    with opened(job) as trainer:
        assert (trainer.step, trainer.state) == (4, {"mine": 4})


LEFT_OPEN = """
import multiprocessing, sys
import grpojax
from tests.numpy_learner import stand_in

stand_in()
trainer = grpojax.Trainer(sys.argv[1])
for _ in range(2):
    child = multiprocessing.get_context("fork").Process(target=print)
    child.start()
    child.join()
    trainer.forward_backward([grpojax.Datum([5], [6], advantages=1)], "cross_entropy")
    trainer.optim_step()
"""


def test_a_trainer_that_is_left_open_is_saved_by_its_process_and_not_by_a_fork(job):
    output = tiny.finish(tiny.grpojax_command(job.file, program=("-c", LEFT_OPEN)))
    assert output.count("Interrupted by the end of the program") == 1
    assert (job.run().saved_steps(), job.broken_link()) == ([2], None)


def test_ctrl_c_inside_an_update_waits_until_the_step_is_on_record(job, monkeypatch):
    def interrupted(self, rate, update=Learner.optim_step):
        found = update(self, rate)
        os.kill(os.getpid(), signal.SIGINT)
        return found

    monkeypatch.setattr(Learner, "optim_step", interrupted)
    with pytest.raises(KeyboardInterrupt), opened(job) as trainer:
        take_step(trainer)
        trainer.save(state=[1])
        take_step(trainer)
    assert (job.run().saved_steps(), job.broken_link()) == ([1], None)


@pytest.mark.parametrize(
    "kind", ["sleeps", *(pytest.param(x, marks=pytest.mark.extra) for x in ("vllm", "experts"))]
)
def test_other_engines_sample_the_latest_weights(job, kind, models, request):
    keys = {"rollout__layout": "resident", "rollout__sleep": True, "rollout__offload": True}
    if kind == "vllm":
        keys = request.getfixturevalue("vllm")
    elif kind == "experts":
        keys = {
            "model__name": models("granitemoe", num_local_experts=8, num_experts_per_tok=3),
            "model__lora": {"rank": 2},
        }
    with opened(job, train__learning_rate=0.01, **keys) as trainer:
        steps = [take_step(trainer) for _ in range(2)]
    assert all(step["sampling/logprob_gap"] < 1e-3 and step["grad_norm"] for step in steps)
    assert (MISMATCH in steps[0]) == (kind == "experts")


ON_TWO_HOSTS = """
import sys
import grpojax
from grpojax.config.loading import parse_overrides
from tests.training.test_own_loop import GOOD, replace, take_step

with grpojax.Trainer(sys.argv[2], parse_overrides(sys.argv[3:])) as trainer:
    try:
        trainer.forward_backward([replace(GOOD, weights=hash(str(sys.argv)) % 999983)], "ppo")
    except grpojax.Refusal as refusal:
        print(refusal)
    for _ in range(STEPS):
        take_step(trainer)
    trainer.save(state=[trainer.step])
"""


@pytest.mark.extra
def test_two_hosts_resume_exactly_and_refuse_different_data(job):
    def run(name, script):
        pair = tiny.start_pair(job, name, "data.max_prompt_tokens=48", program=("-c", script))
        try:
            return "".join(map(tiny.finish, pair))
        finally:
            pair[1].kill()

    assert run("run", f"STEPS = 2{ON_TWO_HOSTS}").count("different data") == 2
    for _ in range(2):
        run("other", f"STEPS = 1{ON_TWO_HOSTS}")
    assert (job.difference(), job.broken_link("other")) == (None, None)
