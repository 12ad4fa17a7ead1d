"""Seeded cases in which every value of a feature meets every value of every other."""

import json
import random
from itertools import combinations, product

from grpojax.config.presets import PRESETS
from tests import tiny
from tests.families import FOR_VLLM, SETTINGS, with_torchvision

FEATURES = {
    "algorithm": list(PRESETS),
    "family": ["llama", "mistral", "qwen2", "qwen3", "ouro", *SETTINGS],
    "weights": ["full", "lora", "nf4"],
    "engine": ["jax", "vllm"],
    "layout": ["inline", "separate", "resident"],
    "slices": [False, True],
    "staleness": [0, 2],
    "dynamic": [False, True],
    "environment": [False, "game", "agent"],
    "teacher": [False, True, "self"],
    "reward_model": [False, True],
    "hosts": [1, 2],
}
"""The first value of each is the quickest to run."""
WITH_EXPERTS = [name for name in SETTINGS if "moe" in name or name in ("deepseek_v3", "gpt_oss")]
SAMPLE_NOTHING = "sft", "dpo", "reward_model"
REFUSED = {
    **{
        (("algorithm", "rltt"), ("family", family)): "needs a looped model"
        for family in FEATURES["family"]
        if family != "ouro"
    },
    **{(("family", f), ("weights", "nf4")): "cannot be held in 4 bits" for f in WITH_EXPERTS},
    (("engine", "vllm"), ("layout", "inline")): "inline runs the JAX engine only",
    (("slices", True), ("staleness", 0)): "older than rollout.max_staleness allows",
    **{(("algorithm", x), ("dynamic", True)): f"does not apply to {x}" for x in SAMPLE_NOTHING},
    **{
        (("algorithm", x), ("teacher", teacher)): f"{x} samples nothing"
        for x, teacher in product(SAMPLE_NOTHING, [True, "self"])
    },
    (("environment", "agent"), ("teacher", "self")): "turns have prompts of their own",
    (("algorithm", "distill"), ("teacher", False)): "distill needs algorithm.teacher",
}
"""Each with words of the message. A case that is refused covers no other pair."""
PLAIN = {name: values[0] for name, values in FEATURES.items()}


def pairs_in(case):
    return set(combinations(((name, case[name]) for name in FEATURES if name in case), 2))


def tried_by(case):
    """sft samples nothing, so it shows nothing of how the features of sampling meet others."""
    pairs, always = pairs_in(case), {"family", "weights", "hosts"}
    if case.get("algorithm") not in SAMPLE_NOTHING:
        return pairs
    return {(a, b) for a, b in pairs if a[0] == "algorithm" or {a[0], b[0]} <= always}


def all_pairs():
    values = ([(name, value) for value in values] for name, values in FEATURES.items())
    return [pair for one, other in combinations(values, 2) for pair in product(one, other)]


def working_cases(seed=0):
    """Start from an open pair, and give each other feature the value that covers the most."""
    draws, cases = random.Random(seed), []
    waiting = [pair for pair in all_pairs() if pair not in REFUSED]
    while waiting:
        wanted = set(waiting)
        tries = (_completed(dict(waiting[-1]), wanted, draws) for _ in range(20))
        cases.append(max(filter(None, tries), key=lambda case: len(tried_by(case) & wanted)))
        covered = tried_by(cases[-1])
        waiting = [pair for pair in waiting if pair not in covered]
    return cases


def _completed(case, wanted, draws):
    first = pairs_in(case)
    for name in draws.sample(list(FEATURES), len(FEATURES)):
        options = [
            case | {name: value} for value in ([case[name]] if name in case else FEATURES[name])
        ]
        allowed = [x for x in options if not pairs_in(x) & REFUSED.keys() and first <= tried_by(x)]
        if not allowed:
            return None
        case = max(allowed, key=lambda option: len(tried_by(option) & wanted))
    return {name: case[name] for name in FEATURES}


def name_of(case):
    said = (x if isinstance(x, str) else name for name, x in case.items() if x != PLAIN[name])
    return "-".join(said) or "plain"


PARTS = """
import zlib

import grpojax


def noise(completions, **kwargs):
    return [zlib.crc32(str(one).encode()) % 8 / 8 for one in completions]


class Game(grpojax.Environment):
    def step(self, message):
        return "more" if len(message["content"]) % 3 else None


async def agent(client, row):
    import openai

    async with openai.AsyncOpenAI(base_url=client.base_url, api_key=client.api_key) as api:

        async def say(messages, text):
            messages.append({"role": "user", "content": text})
            reply = await api.chat.completions.create(model="", messages=messages, max_tokens=6)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            return messages[-1]["content"] or ""

        first = await say(main := [], row["prompt"])
        more = await client.call("count", lambda: len(first) % 3)
        for _ in range(more):
            await say(main, (await say([], first[:4] + "?"))[:2])
"""


def job_of(case, request):
    """Write a case's config, and give it with its model's folder."""
    models, tmp_path = map(request.getfixturevalue, ("models", "tmp_path"))
    family, on_vllm = case["family"], case["engine"] == "vllm"
    settings = SETTINGS.get(family, {}) | (FOR_VLLM.get(family, {}) if on_vllm else {})
    job = tiny.Job(folder := models(family, **settings), tmp_path)
    (tmp_path / "parts.py").write_text(PARTS)
    rows = [{"prompt": f"{n} + {n}?", "completion": str(2 * n)} for n in range(9)]
    rows = [row | {"chosen": row["completion"], "rejected": "no"} for row in rows]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job.edit(
        model={
            "lora": None if case["weights"] == "full" else {"rank": 4},
            "quantize": "nf4" if case["weights"] == "nf4" else None,
        },
        rewards=["parts.py:noise"],
        algorithm={"name": case["algorithm"], "dynamic_sampling": case["dynamic"]},
        rollout={
            "layout": case["layout"],
            "offload": case["layout"] == "resident",
            "max_staleness": case["staleness"],
            "slice_tokens": (12 if case["environment"] else 4) if case["slices"] else None,
        },
    )
    if case["teacher"] == "self":
        job.edit(algorithm={"teacher": "self", "teacher_context": "completion"})
    elif case["teacher"]:
        job.edit(algorithm={"teacher": str(models("qwen3", seed=1))})
    if case["reward_model"]:
        job.edit(rewards=["parts.py:noise", {"model": str(models("qwen2", num_labels=1))}])
    if case["environment"] == "agent":
        job.edit(
            data={"max_prompt_tokens": 16},
            environment={"agent": "parts.py:agent"},
            rollout={"max_new_tokens": 32, "stop": list("0123")},
        )
    if (
        case["environment"] == "game"
    ):  # The stop strings end turns, which a random model seldom does.
        job.edit(
            data={"max_prompt_tokens": 16},
            environment={"factory": "parts.py:Game", "max_turns": 2},
            rollout={"max_new_tokens": 24, "stop": list("0123456789")},
        )
    if on_vllm:
        keys = request.getfixturevalue("vllm").items()
        job.edit(rollout={name.removeprefix("rollout__"): value for name, value in keys})
    if on_vllm and "3_5" in family:
        python = with_torchvision(request.getfixturevalue("vllm_python"), tmp_path)
        job.edit(model={"dtype": "bfloat16"}, rollout={"python": python, "max_logprob_gap": 0.5})
    return job, folder
