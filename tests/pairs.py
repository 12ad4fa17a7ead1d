"""Seeded cases in which every value of a feature meets every value of every other."""

import json
import random
import shutil
from itertools import combinations, product

from tokenizers import Tokenizer

from grpojax.chat.vision import PatchedVision, TiledVision
from grpojax.config.presets import PRESETS
from tests import agents, pictures, s3, tiny, vision
from tests.engines.test_images import FOR_VLLM_TOWERS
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
    "environment": [False, "game", "agent", "python"],
    "teacher": [False, True, "self"],
    "reward_model": [False, True],
    "hosts": [1, 2],
    "code": [False, True],
    "images": [False, "frozen_tower", "trained_tower"],
    "top_p": [False, True],
    "context": [1, 2, 4],
    "bucket": [False, True],
}
"""The first value of each is the quickest to run. A context of 4 spans two hosts, if there are."""
PLAIN = {name: values[0] for name, values in FEATURES.items()}
WITH_EXPERTS = [name for name in SETTINGS if "moe" in name or name in ("deepseek_v3", "gpt_oss")]
WITH_TOWER = {
    "llama": "idefics3",
    "qwen3": "qwen3_vl",
    "qwen3_5_text": "qwen3_5",
    "qwen3_5_moe_text": "qwen3_5_moe",
}
"""With images, a family stands for the model that wraps it."""
SAMPLE_NOTHING = "sft", "dpo", "reward_model"
_IMAGES = [("images", value) for value in FEATURES["images"][1:]]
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
    **{
        (("family", family), images): words
        for family in FEATURES["family"]
        for images, words in zip(_IMAGES, ["given only text", "has no vision tower"], strict=True)
        if family not in WITH_TOWER
    },
    **{(("algorithm", "rltt"), images): "needs a looped model" for images in _IMAGES},
    **{(("algorithm", "reward_model"), images): "has no classifier for" for images in _IMAGES},
    **{(("reward_model", True), images): "a reward model reads only text" for images in _IMAGES},
    **{
        (("weights", weights), ("images", "trained_tower")): "which model.lora cannot hold"
        for weights in ("lora", "nf4")
    },
}
"""Each with words of the message. A case that is refused covers no other pair."""
_AGENT_IN_SLICES = ("slices", True), ("environment", "agent")
TRIPLES = [
    *((*_AGENT_IN_SLICES, x) for x in [("top_p", True), ("context", 2), ("context", 4)]),
    *((*_AGENT_IN_SLICES, ("family", family)) for family in SETTINGS),
    *((("family", x), ("engine", "vllm"), ("images", "trained_tower")) for x in WITH_TOWER),
]
"""Values that must also meet three at a time."""
FIRST = {
    ("environment", "python"),
    *product(["code", "top_p", "bucket"], [True]),
    *product(["context"], [2, 4]),
    *_IMAGES,
}
"""The values that have been run least. Their pairs come first, for a run that is cut short."""
SAMPLE = [
    PLAIN
    | {"engine": "vllm", "layout": "separate", "slices": True, "staleness": 2}
    | {"environment": "python", "code": True, "images": "frozen_tower", "top_p": True},
    PLAIN | {"algorithm": "dpo", "hosts": 2, "context": 4, "bucket": True},
]
"""The cases of every test run."""
_A_CASE = 1000
"""The worth of a pair that saves a whole case."""
_SLOW = ("engine", "vllm"), ("hosts", 2)
_BESIDE_SAMPLING = {"family", "weights", "hosts", "images", "context", "bucket"}


def pairs_in(case):
    return set(combinations(((name, case[name]) for name in FEATURES), 2))


def tried_by(case):
    """Give the pairs and triples that a case shows to work."""
    triples = {triple for triple in TRIPLES if case.items() >= set(triple)}
    return {values for values in pairs_in(case) | triples if _shows(case["algorithm"], values)}


def _shows(algorithm, values):
    """sft samples nothing, so it shows nothing of how the features of sampling meet others."""
    if algorithm not in SAMPLE_NOTHING:
        return True
    names = {name for name, _ in values}
    return "algorithm" in names or names <= _BESIDE_SAMPLING


def all_pairs():
    values = ([(name, value) for value in values] for name, values in FEATURES.items())
    return [pair for one, other in combinations(values, 2) for pair in product(one, other)]


def working_cases(seed=0):
    """Start from an open pair or triple, and give each other feature the value that adds the most.

    Each algorithm with each family takes a case of its own. Such a pair is therefore worth the
    most, and is the last to start from. The rest then fits in beside those.
    """
    draws, cases = random.Random(seed), list(SAMPLE)
    done = REFUSED.keys() | set().union(*map(tried_by, cases))
    waiting = {x: _worth(x) for x in [*TRIPLES, *all_pairs()] if x not in done}
    while waiting:
        urgency = max(set(waiting.values()) - {_A_CASE}, default=_A_CASE)
        starts = [values for values, worth in waiting.items() if worth == urgency]
        tries = (_completed(draws.choice(starts), waiting, draws) for _ in range(20))
        cases.append(max(filter(None, tries), key=lambda case: _adds(case, waiting)))
        for values in tried_by(cases[-1]):
            waiting.pop(values, None)
    return cases


def _worth(values):
    if [name for name, _ in values] == ["algorithm", "family"]:
        return _A_CASE
    if len(values) == 3:
        return 100
    return 20 if FIRST.intersection(values) else 1


def _adds(case, waiting):
    return sum(waiting.get(values, 0) for values in tried_by(case))


def _completed(start, waiting, draws):
    """Give None at a dead end. A slow value must add more than the usual to be chosen."""
    case = dict(start)
    for name in ["algorithm", *draws.sample(list(FEATURES), len(FEATURES))]:
        if name in case:
            continue
        gains = {}
        for value in FEATURES[name]:
            own, algorithm = (name, value), case.get("algorithm", value)
            pairs = [pair for other in case.items() for pair in ((own, other), (other, own))]
            if REFUSED.keys().isdisjoint(pairs) and _shows(algorithm, start):
                added = (waiting[x] for x in pairs if x in waiting and _shows(algorithm, x))
                gains[value] = sum(added) - (15 if own in _SLOW else 0)
        if not gains:
            return None
        is_drawn = name == "algorithm"  # Too little is known yet to choose it.
        case[name] = draws.choice(list(gains)) if is_drawn else max(gains, key=gains.get)
    return {name: case[name] for name in FEATURES}


def name_of(case):
    said = (_word(name, value) for name, value in case.items() if value != PLAIN[name])
    return "-".join(said) or "plain"


def _word(name, value):
    if name == "context":
        return f"context{value}"
    return value if isinstance(value, str) else name


PARTS = """
import zlib

import grpojax


def noise(completions, **kwargs):
    return [zlib.crc32(str(one).encode()) % 8 / 8 for one in completions]


class Game(grpojax.Environment):
    def step(self, message):
        return "more" if len(message["content"]) % 3 else None


class ShowingGame(Game):
    def step(self, message):
        from PIL import Image

        shade = zlib.crc32(message["content"].encode()) % 256
        return super().step(message) and Image.new("RGB", (24, 24), (shade, 99, 0))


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
RIGHT, WRONG = "x + x", "x"
PROGRAMS = [
    f"```\ndef f(x): return {body}  # {n}\n```\n"
    for n, body in enumerate([RIGHT] * 5 + [WRONG] * 2)
]
_CELLS = [f"n = globals().get('n', 0) + {n}; n" for n in range(1, 8)]
CALLS = [agents.call("python", code=cell) for cell in _CELLS]
"""Each program and each call is one token, so a random model writes them. The calls keep state."""
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role[0] }}"
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text or 'PLACE' }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>a{% endif %}"
)
IMAGE_TOKEN = len(tiny.SPECIAL) + len(tiny.LETTERS)
_FOR_TILES = ["<image>", "<fake_token_around_image>", "<global-img>"]
_FOR_PATCHES = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]


def job_of(case, request):
    """Write a case's config, and give it with its model's folder."""
    models, tmp_path = map(request.getfixturevalue, ("models", "tmp_path"))
    bucket = request.getfixturevalue("bucket") if case["bucket"] else None

    def placed(folder):
        return str(s3.upload(folder, bucket / folder.name) if bucket else folder)

    folder = _model_of(case, models, tmp_path / "policy")
    job = tiny.Job(placed(folder), tmp_path)
    (tmp_path / "parts.py").write_text(PARTS)
    rewards = ["parts.py:noise"]
    if case["code"]:
        rewards.append("code")
    if case["reward_model"]:
        rewards.append({"model": placed(models("qwen2", num_labels=1))})
    job.edit(
        model={
            "lora": None if case["weights"] == "full" else {"rank": 4},
            "quantize": "nf4" if case["weights"] == "nf4" else None,
            "freeze_vision": case["images"] != "trained_tower",
        },
        data={"train": placed(_rows_of(case, tmp_path / "rows"))},
        rewards=rewards,
        algorithm={"name": case["algorithm"], "dynamic_sampling": case["dynamic"]},
        rollout={
            "layout": case["layout"],
            "offload": case["layout"] == "resident",
            "max_staleness": case["staleness"],
            "slice_tokens": (12 if case["environment"] else 4) if case["slices"] else None,
            "top_p": 0.8 if case["top_p"] else 1,
        },
        train={"mesh": {"fsdp": 1, "context": case["context"]}},
    )
    if case["teacher"] == "self":
        job.edit(algorithm={"teacher": "self", "teacher_context": "completion"})
    elif case["teacher"]:
        job.edit(algorithm={"teacher": placed(_teacher_of(case, models, tmp_path / "teacher"))})
    if case["environment"]:
        is_longer = case["images"] or case["environment"] == "python"
        job.edit(data={"max_prompt_tokens": 32 if is_longer else 16})
        job.edit(**_episodes_of(case))
    if case["engine"] == "vllm":
        keys = request.getfixturevalue("vllm").items()
        job.edit(rollout={name.removeprefix("rollout__"): value for name, value in keys})
        if "3_5" in case["family"] or case["images"]:
            python = with_torchvision(request.getfixturevalue("vllm_python"), tmp_path)
            job.edit(rollout={"python": python})
        if "3_5" in case["family"]:
            job.edit(model={"dtype": "bfloat16"}, rollout={"max_logprob_gap": 0.5})
    job.folder = bucket or tmp_path  # The runs go there.
    return job, folder


def _episodes_of(case):
    """The stop strings end turns, which a random model seldom does."""
    if case["environment"] == "agent":
        return {
            "environment": {"agent": "parts.py:agent"},
            "rollout": {"max_new_tokens": 32, "stop": list("0123")},
        }
    if case["environment"] == "python":
        return {
            "environment": {"tools": ["python"], "parser": "hermes", "max_turns": 3},
            "rollout": {"max_new_tokens": 32, "stop": ["</tool_call>"]},
        }
    game = "parts.py:ShowingGame" if case["images"] else "parts.py:Game"
    return {
        "environment": {"factory": game, "max_turns": 2},
        "rollout": {"max_new_tokens": 32 if case["images"] else 24, "stop": list("0123456789")},
    }


def _rows_of(case, folder):
    folder.mkdir()
    rows = []
    for n in range(9):
        row = {"prompt": f"{n} + {n}?", "completion": str(2 * n)}
        row |= {"chosen": row["completion"], "rejected": "no"}
        if case["code"]:
            row["test_list"] = [f"assert f({n + 1}) == {2 * n + 2}"]
        if case["images"]:
            pictures.noise(n, 24 + 12 * (n % 3), 24).save(folder / f"{n}.png")
            row |= {"prompt": "<image>" + row["prompt"], "image": f"{n}.png"}
        rows.append(row)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


def _model_of(case, models, folder):
    family, on_vllm = case["family"], case["engine"] == "vllm"
    if case["images"] and family in WITH_TOWER:
        changes = FOR_VLLM_TOWERS[WITH_TOWER[family]] if on_vllm else {}
        return _seeing(case, folder, **changes)
    settings = SETTINGS.get(family, {}) | (FOR_VLLM.get(family, {}) if on_vllm else {})
    return _with_tokens(case, shutil.copytree(models(family, **settings), folder))


def _teacher_of(case, models, folder):
    if case["images"]:  # Another size also gives it other random weights.
        return _seeing(case, folder, vision_config={"intermediate_size": 56})
    return _with_tokens(case, shutil.copytree(models("qwen3", seed=1), folder))


def _seeing(case, folder, **changes):
    vision.write_model(WITH_TOWER[case["family"]], folder, image_token_id=IMAGE_TOKEN, **changes)
    tiled = pictures._TILED | {"do_image_splitting": False}
    processor = tiled if case["family"] == "llama" else pictures._PATCHED
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return _with_tokens(case, folder)


def _with_tokens(case, folder):
    """Add what the case needs to a small model's tokenizer, which leaves some of its ids unused."""
    special, plain, place = [], [], ""
    if case["images"] and case["family"] == "llama":
        special, place = _FOR_TILES, TiledVision.place
    elif case["images"]:
        special, place = _FOR_PATCHES, PatchedVision.place
    if case["code"]:
        plain += PROGRAMS
    if case["environment"] == "python":
        plain += CALLS
    if not (special or plain):
        return folder
    settings = json.loads((folder / "tokenizer.json").read_text())
    settings["model"]["vocab"] |= {x: n for n, x in enumerate([*special, *plain], IMAGE_TOKEN)}
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"chat_template": TEMPLATE.replace("PLACE", place), "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
