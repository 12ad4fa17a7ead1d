"""An agent that summarizes its context and starts a sub-agent, against plain PyTorch.

The reference knows no branch. It scores each of the agent's calls alone, in the agent's order.
"""

import json
import re
from dataclasses import replace
from itertools import groupby

import jax
import numpy as np
import pytest
from transformers import PreTrainedTokenizerFast

from grpojax.config.loading import load
from grpojax.models.unloading import named
from grpojax.planning.plan import make_plan
from grpojax.types import Branch, Episode, Group, Score
from tests import naive, tiny
from tests.families import SETTINGS

pytestmark = pytest.mark.slow


async def agent(client, row):
    """Think, summarize, go on from the summary, take a turn back, ask a sub-agent, and answer."""
    calls = []

    async def say(messages, text):
        messages.append({"role": "user", "content": text})
        reply = await client.chat(messages, max_tokens=3 + len(calls) % 3)
        calls.append({"messages": list(messages), "reply": reply.get("content") or ""})
        messages.append(reply)
        return re.sub("[^a-z0-9]", "", calls[-1]["reply"])

    first, second = [], []
    if len(await say(first, row["prompt"])) % 2:  # So episodes differ in their numbers of turns.
        await say(first, "more")
    await say(second, "so " + await say(first, "sum up"))
    await say(first[:2], "again")  # Its branch has the first reply as context.
    found = await say([{"role": "system", "content": "help"}], row["prompt"])
    if found < "n":  # Otherwise the sub-agent has the last word.
        await say(second, "it says " + found)
    said = "".join(call["reply"] for call in calls)
    return {"score": sum(map(ord, said)) % 10 / 10, "calls": json.dumps(calls)}


def own_loss(logprobs, old_logprobs, advantages, mask):
    return -jax.numpy.exp(logprobs - old_logprobs) * advantages * mask


def sampled_turns(line):
    """Give each run of sampled tokens as a sequence of its own, after all that it followed."""
    ids, end = line["completion_ids"], 0
    for is_sampled, run in groupby(line["sampled"]):
        start, end = end, end + len(list(run))
        if is_sampled:
            turn = Branch.given(line["prompt_ids"] + ids[:start], ids[start:end])
            yield replace(turn, logprobs=np.float32(line["logprobs"][start:end]))


def as_called(lines, tokenizer):
    """Find each of an episode's calls among its lines' sampled tokens, once, and none left over."""

    def plain(ids):
        return "".join(tokenizer.decode(ids, skip_special_tokens=True).split())

    left, turns = [turn for line in lines for turn in sampled_turns(line)], []
    calls = json.loads(lines[0]["extras"]["calls"])
    for call in calls:
        asked = tokenizer.apply_chat_template(call["messages"], add_generation_prompt=True)
        [turn] = [t for t in left if plain(t.prompt.ids) == plain(asked["input_ids"])]
        assert plain(turn.ids) == "".join(call["reply"].split())
        if all(message["role"] != "assistant" for message in call["messages"]):
            assert turn.prompt.ids.tolist() == asked["input_ids"]
        left.remove(turn)
        turns.append(turn)
    assert not left
    replies = "".join(call["reply"] for call in calls)
    return Episode(tuple(turns), score=Score(sum(map(ord, replies)) % 10 / 10))


@pytest.mark.parametrize(
    "keys",
    [
        {"algorithm.name": "grpo"},
        {"algorithm.aggregation": "sequence_mean"},
        {"algorithm.name": "gspo", "train.passes": 2, "algorithm.clip_high": 0.2},
        {"algorithm.name": "ppo", "train.passes": 2},
    ],
    ids=lambda keys: next(iter(keys.values())),
)
def test_two_updates_match_pytorch(models, tmp_path, keys):
    assert_matches_pytorch(models(), tmp_path, keys)


@pytest.mark.extra
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_text"])
def test_so_do_replayed_experts_and_recurrent_layers(models, tmp_path, family):
    assert_matches_pytorch(models(family, **SETTINGS[family]), tmp_path, {})


@pytest.mark.extra
def test_so_does_a_users_loss_over_whole_sequences(models, tmp_path):
    assert_matches_pytorch(models(), tmp_path, {"algorithm.loss": f"{__file__}:own_loss"})


@pytest.mark.extra
def test_so_does_distillation(models, tmp_path):
    keys = {"algorithm.name": "distill", "algorithm.teacher": str(models(seed=1))}
    keys |= {"data.validation": 2}
    assert_matches_pytorch(models(), tmp_path, keys, naive.load(models(seed=1)))


def assert_matches_pytorch(model, folder, keys, teacher=None):
    job = tiny.Job(model, folder)
    job.edit(
        data={"max_prompt_tokens": 32},
        rewards=[],
        rollout={"max_new_tokens": 48},
        train={"steps": 2, "epsilon": 1e-4, "microbatch_tokens": 128},
    )
    keys = keys | {"environment.agent": f"{__file__}:agent"}
    metrics = job.train(**keys).metrics

    config = load(folder / "run/config.yaml")
    tokenizer = PreTrainedTokenizerFast.from_pretrained(model)
    reference = naive.Trainer(naive.load(model), config, teacher)
    for step, logged in enumerate(metrics, 1):
        lines = job.samples(step)
        episodes = [
            as_called(list(own), tokenizer)
            for _, own in groupby(lines, lambda line: (line["group"], line["episode"]))
        ]
        assert (len(episodes), len(lines)) == (8, 32)
        assert sum(not line["sampled"][0] for line in lines) == 8
        assert len({len(episode.branches) for episode in episodes}) > 1
        assert sum(len(episode.ids) for episode in episodes) == logged["tokens/generated"]
        groups = [Group(n, None, tuple(episodes[4 * n : 4 * n + 4])) for n in range(2)]
        assert logged["loss"] == pytest.approx(reference.step(groups), abs=1e-4)

    architecture = make_plan(config).memory_plan.architecture
    arrays = jax.device_put(job.arrays(), jax.NamedSharding(tiny.mesh_of(1, 1), jax.P()))
    for part, name, tolerance in (("params", "params", 1e-4), ("adam/mu", "exp_avg", 5e-4)):
        own = {k.removeprefix(f"{part}/"): x for k, x in arrays.items() if k.startswith(part)}
        found = dict(named(architecture, own))
        wanted = {k: x.reshape(found[k].shape) for k, x in reference.state(name).items()}
        tiny.assert_close(found, wanted, tolerance)
