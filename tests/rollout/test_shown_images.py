"""Images in whole runs: from rows, tools, environments and agents' requests, and over a resume."""

# ruff: noqa: F811
import json
import re
import socket
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

from grpojax import Environment, Refusal
from grpojax.cli.main import main
from grpojax.records.progress import read_tokens
from grpojax.runtime.pictures import MARKS, read_picture
from grpojax.training.build import engines, trainer
from tests import agents, pictures, served, tiny
from tests.chat import say
from tests.ecosystem.playing import told
from tests.numpy_learner import NumpyLearner
from tests.pictures import data_url, in_base64, noise, saved, seeing  # noqa: F401
from tests.scripted_engine import ScriptedEngine

pytestmark = pytest.mark.slow
DONE = Counter()


def lengths(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]


def brightness(media):
    return sum(int(abs(one.load()).sum()) * one.start for one in media)


@pytest.fixture
def job(seeing, tmp_path, monkeypatch):
    """The model says `job.turn(calls so far, sum of pixels, number)`. `job.learnt` has samples."""

    class Seeing(NumpyLearner):
        def forward_backward(self, samples, loss):
            job.learnt += samples
            self._gradient += sum(brightness(sample.media) for sample in samples) / 1e6
            return super().forward_backward(samples, loss)

    def reply(request, number, seed, earlier):
        job.asked.append(request)
        text = tokenizer.decode([*request.prompt.tolist(), *earlier.tolist()], False)
        begun, calls = text.rpartition("assistant\n")[2], text.count("<tool_response>")
        turn = job.turn(calls, brightness(request.media), number)
        return tokenizer.encode((turn + agents.END)[len(begun) :]).ids

    job = pictures.make_job(seeing("qwen3_vl"), tmp_path)
    tokenizer = Tokenizer.from_file(str(seeing("qwen3_vl") / "tokenizer.json"))
    job.learnt, job.asked, job.image_token = [], [], tokenizer.token_to_id("<|image_pad|>")
    job.edit(data={"max_prompt_tokens": 2048, "shuffle": False}, rewards=["length"])
    job.edit(rollout={"prompts_per_step": 1, "group_size": 2, "max_new_tokens": 600})
    job.edit(run={"keep_groups": "all"}, train={"steps": 1})
    monkeypatch.setattr(trainer, "Learner", Seeing)
    monkeypatch.setattr(engines, "JaxEngine", lambda *_, **__: ScriptedEngine(reply))
    return job


def calling_once(name, **arguments):
    return lambda calls, *_: "ok" if calls else agents.call(name, **arguments)


def assert_saw(job, *images):
    """The engine's last request and the learner's last sample have these, at the image's tokens."""
    request, sample = job.asked[-1], job.learnt[-1]
    assert request.media == sample.media
    for one, image in zip(sample.media, images, strict=True):
        np.testing.assert_array_equal(one.load.picture.open(), image)
    places = np.flatnonzero(np.append(sample.prefix, sample.ids) == job.image_token).tolist()
    assert places == [place for one in sample.media for place in range(one.start, one.end)]


def zoom(x: int):
    """Zoom.

    Args:
        x: Where.
    """
    DONE["work"] += 1
    return [{"type": "text", "text": "See"}, {"type": "image", "image": noise(x, 30 + x % 40, 50)}]


class Gallery(Environment):
    def reset(self, image):
        self.seed = int(np.sum(image.open())) % 1000
        return noise(self.seed)

    def step(self, message):
        self.seed += len(message["content"]) + 1
        return None if self.seed % 5 == 0 else [{"type": "image", "image": saved(noise(self.seed))}]


class SavedGallery(Gallery):
    def get_state(self):
        return self.seed

    def set_state(self, state):
        self.seed = state


async def critic(client, row):
    messages = [say("user", row["prompt"])]
    for count in range(3):
        messages.append(await client.chat(messages))
        url = data_url(noise(len(messages[-1]["content"])))
        shown = say("user", [{"type": "image_url", "image_url": {"url": url}}])
        messages = [*messages, shown] if count else [shown]


@pytest.mark.parametrize(
    "keys",
    [
        {"tools": [zoom]},
        {"tools": [zoom], "history": "template"},
        {"factory": Gallery},
        {"factory": SavedGallery},
        {"agent": critic},
    ],
    ids=["tool", "rendered anew", "replayed", "restored", "agent"],
)
def test_episodes_with_images_that_stop_after_every_step_equal_unbroken_ones(keys, job):
    def turn(calls, pixels, number):
        if "tools" in keys and calls <= number % 3:
            return agents.call("zoom", x=pixels % 97 + number % 2)
        return str(pixels) * (1 + (pixels + number) % 5)

    job.turn, work = turn, []
    job.edit(rollout={"slice_tokens": 70, "max_staleness": 8}, train={"steps": 4})
    own, stored = {f"environment__{name}": value for name, value in keys.items()}, []
    for name, stops in (("other", [None]), ("run", [1, 2, 3, None])):
        DONE.clear()
        for stop in stops:
            job.train(name, [lengths], run__stop_after=stop, environment__max_turns=4, **own)
            stored += read_tokens(job.run(), stop) if stop else []
        work.append(DONE["work"])
    assert (job.difference(), job.broken_link(), work[0]) == (None, None, work[1])
    assert "no longer equals" not in (job.folder / "run/logs/trainer_0.log").read_text()
    assert any(name.startswith("image_") for name in stored)
    assert len({version for line in job.samples(4) for version in line["token_versions"]}) > 1
    assert any(x.start > len(sample.prefix) for sample in job.learnt for x in sample.media)


def test_a_changed_image_makes_another_run(job):
    job.turn = lambda _, pixels, number: "a" * (number + 1)
    job.train()
    noise(9).save(job.folder / "5.png")
    with pytest.raises(Refusal, match=r"the training data: .* other rows"):
        job.train(train__steps=2)


def test_mcps_and_verls_tools_show_images(job):
    server = Path(__file__).parents[1] / "ecosystem/mcp_server.py"
    job.turn = calling_once("picture")
    job.train(rewards=[lengths], environment__mcp=[[sys.executable, str(server)]])
    assert_saw(job, noise(0), [[[255, 0, 0]]])
    assert MARKS.sub("#", told(job.samples(1)[0])[0]) == "Here:\n#"
    (job.folder / "verls.py").write_text(
        "from verl.tools.function_tool import function_tool\n"
        "from verl.tools.schemas import ToolResponse\n"
        "from tests.pictures import noise\n"
        "@function_tool\n"
        "def crop() -> str:\n"
        "    'Crop.'\n"
        "    return ToolResponse(text='So.', image=[noise(7), noise(8)])\n"
    )
    job.turn = calling_once("crop")
    job.train("other", [lengths], environment__tools=[str(job.folder / "verls.py")])
    assert_saw(job, noise(0), noise(7), noise(8))


@pytest.mark.parametrize(
    ("result", "keys", "shown"),
    [
        ([{"type": "image", "image": b"png"}], {}, "error.*An image cannot be used: it is broken"),
        ([{"type": "image", "path": __file__}], {}, "error.*no file is read"),
        (read_picture(saved(noise(5))).mark, {}, MARKS.pattern),
        ([{"type": "image", "image": noise(1, 60, 60)}], {"rollout__max_new_tokens": 80}, "…"),
        (noise(1), {"environment__max_result_characters": 20}, r"^\n\[…\]\n$"),
    ],
    ids=["broken", "a path", "only a mark", "no room", "cut"],
)
def test_a_tools_image_is_shown_whole_or_not_at_all(result, keys, shown, job):
    def look():
        """Look."""
        return result

    job.turn = calling_once("look")
    job.train(rewards=[lengths], environment__tools=[look], **keys)
    assert re.search(shown, told(job.samples(1)[0])[0])
    assert_saw(job, noise(0))


def image_part(agent, url):
    if agent is served.MessagesAgent:
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        return {"type": "image", "source": source if "," in url else {"type": "url", "url": url}}
    if agent is served.ResponsesAgent:
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.mark.parametrize("agent", served.AGENTS)
def test_each_api_takes_images_in_base64_and_in_no_other_way(agent, job):
    def play(client, row):
        own = agent(client, max_retries=0)
        with socket.create_server(("127.0.0.1", 0)) as server:
            server.setblocking(False)
            path, port = job.folder / "1.png", server.getsockname()[1]
            for url in (f"http://127.0.0.1:{port}/1.png", path.as_uri(), str(path)):
                own.history = [say("user", [image_part(agent, url)])]
                with pytest.raises(served.REFUSED, match="no URL is fetched and no file is read"):
                    own.say()
            with pytest.raises(BlockingIOError):
                server.accept()
        own.history = [say("user", [image_part(agent, data_url(noise(7)))])]
        own.say()
        result = own.history[-1]["content"][0] if agent is served.MessagesAgent else own.history[-1]
        result["output" if "output" in result else "content"] = [
            image_part(agent, data_url(noise(8, 40, 70)))
        ]
        own.say()

    job.turn = lambda calls, _, number: "a" * (number + 1) if calls else agents.call("weather")
    job.train(rewards=[lengths], environment__agent=play)
    assert [line["finish_reason"] for line in job.samples(1)] == ["stop"] * 2  # One branch each.
    assert_saw(job, noise(7), noise(8, 40, 70))


def test_a_history_with_another_image_is_another_branch(job):
    async def play(client, row):
        first, other = ([say("user", [{"type": "image", "image": noise(n)}])] for n in (7, 8))
        await client.chat([*other, await client.chat(first), say("user", "Sure?")])

    job.turn = lambda *_: "ok"
    job.train(rewards=[lengths], environment__agent=play)
    assert [line["branch"] for line in job.samples(1)] == [0, 1, 0, 1]
    assert job.asked[-1].media[0].load.picture.open() == noise(8)


async def long_winded(client, row):
    for letters in range(19, 27):
        image = {"type": "image", "image": noise(letters)}
        await client.chat([say("user", [{"text": "a" * letters}, image])], max_tokens=4)


def test_a_prompt_that_is_too_long_for_a_branchs_start_is_parted_outside_images(job):
    job.turn = lambda _, pixels, number: "a" * (number + 1)
    job.edit(data={"max_prompt_tokens": 32}, environment={"max_turns": 8})
    job.train(rewards=[lengths], environment__agent=long_winded)
    # An image's four tokens begin at 26, 27, ..., 33.
    assert [len(sample.prefix) for sample in job.learnt[:8]] == [32, 32, 32, 29, 30, 31, 32, 32]
    assert [sample.media[0].start for sample in job.learnt[:8]] == list(range(26, 34))


def test_the_report_shows_thumbnails(job, browser_path):
    from playwright.sync_api import sync_playwright

    job.turn = calling_once("zoom", x=1)
    out = job.folder / "page.html"
    noise(0, 640, 320).save(job.folder / "0.png")
    held = job.folder / "held.jsonl"
    held.write_text(json.dumps({"prompt": "Hm?", "image": in_base64(noise(9))}))
    job.train(rewards=[lengths], environment__tools=[zoom], data__validation=str(held))
    assert main(["report", str(job.folder / "run"), "--out", str(out)]) == 0
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path).new_page()
        page.goto(out.as_uri())
        widths = "all => Promise.all(all.map(x => x.decode().then(() => x.naturalWidth)))"
        assert page.locator("#groups img").evaluate_all(widths) == [160, 31, 31]
        assert page.locator("#answers img").evaluate_all(widths)[:2] == [30, 31]


@pytest.mark.parametrize("algorithm", ["sft", "dpo"])
def test_supervised_training_learns_what_only_the_image_tells(algorithm, seeing, tmp_path):
    """Blind, a model could do no better than a coin, whose loss is 0.69 for the one letter."""
    job = pictures.make_job(seeing("idefics3"), tmp_path)
    rows = [
        {"prompt": "?", "image": f"{n}.png", "completion": "ab"[n]}
        | {"chosen": "ab"[n], "rejected": "ba"[n]}
        for n in (0, 1)
    ]
    pictures.write_rows(job, rows)
    job.edit(rewards=[], algorithm={"name": algorithm}, train={"steps": 60, "learning_rate": 3e-3})
    job.train(data__processor_args={"do_image_splitting": False})
    assert job.run().records("metrics.jsonl")[-1]["loss"] < 0.1


@pytest.mark.extra
def test_a_real_run_that_is_killed_in_slices_equals_an_unbroken_one(seeing, tmp_path):
    job = pictures.make_job(seeing("idefics3"), tmp_path)
    job.edit(
        environment={"factory": f"{__file__}:SavedGallery", "max_turns": 3},
        data={"processor_args": {"do_image_splitting": False}},
        rollout={
            "max_new_tokens": 128,
            "slice_tokens": 32,
            "max_staleness": 4,
            "stop": [*"abcdefghijklmnopqrstuvwxyz"],
        },
        train={"steps": 6},
        checkpoint={"every_steps": 1},
        rewards=[f"{__file__}:lengths"],
        run={"keep_groups": "all"},
    )
    tiny.finish(job.start("other"))
    with job.start() as process:
        while process.poll() is None and not (
            job.run().has_trained() and max(job.run().saved_steps(), default=0) >= 2
        ):
            time.sleep(0.01)
        process.kill()
    assert 2 <= job.run().saved_steps()[-1] < 6
    tiny.finish(job.start())
    assert (job.difference(), job.broken_link()) == (None, None)
    assert any(MARKS.search(text) for line in job.samples(6) for text in told(line))
