"""Episodes that go on under newer weights, and that a checkpoint holds."""

import asyncio
import itertools
from collections import Counter

import numpy as np
import pytest

from grpojax import Environment, Refusal
from grpojax.placement.engine_memory import EngineMemory
from grpojax.records.progress import read_stored
from tests import agents, naive, tiny
from tests.numpy_learner import stand_ins  # noqa: F401
from tests.scripted_engine import ScriptedEngine

pytestmark = pytest.mark.slow
SLICED = {"max_new_tokens": 96, "slice_tokens": 24, "max_staleness": 3}
DONE = Counter()
"""The work of tools and environments, which no checkpoint holds."""


def noise(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]


class Game(Environment):
    """Its replies depend on all earlier turns, and it lasts for 1 to 7."""

    def reset(self, answer):
        self.total = answer

    def step(self, message):
        DONE["work"] += 1
        self.total += len(message["content"]) + 1
        return None if self.total % 5 == 0 else str(self.total % 10)

    def reward(self):
        return self.total


class SavedGame(Game):
    def get_state(self):
        return {"total": self.total}

    def set_state(self, state):
        self.total = state["total"]


async def summarizer(client, row):
    def work():
        DONE["work"] += 1
        return len(text)

    messages = [{"role": "user", "content": row["prompt"]}]
    for count in range(6):
        messages.append(await client.chat(messages, max_tokens=7))
        side = [{"role": "user", "content": (text := messages[-1]["content"])}]
        if (found := await client.call("work", work)) % 4 == 0:
            break
        text = (await client.chat(side, max_tokens=7))["content"]
        messages = [*(messages if count % 2 else []), {"role": "user", "content": f"{text}{found}"}]


@pytest.fixture
def job(models, tmp_path):
    job = tiny.Job(models(), tmp_path)
    job.edit(data={"max_prompt_tokens": 16}, rollout=SLICED, train={"steps": 6})
    job.edit(environment={"max_turns": 12}, run={"keep_groups": "all"})
    return job


def unbroken_and_resumed(job, **keys):
    """Stop the second run after every step. Give the work that each did."""
    work = []
    for name, stops in (("other", [None]), ("run", [1, 2, 3, 4, 5, None])):
        DONE.clear()
        for stop in stops:
            job.train(name, [noise], run__stop_after=stop, **keys)
            if stop == 3:
                pending = read_stored(job.run(), 3)["source"]["pending"]
                assert any(e["call_log"] for group in pending for e in group["episodes"])
        work.append(DONE["work"])
    return work


@pytest.mark.parametrize(
    ("keys", "works_again"),
    [
        ({"environment__factory": Game}, True),
        ({"environment__factory": SavedGame, "data__validation": 2}, False),
        ({"environment__factory": SavedGame, "environment__max_episodes": 5}, False),
        (
            {
                "environment__agent": summarizer,
                "rollout__max_new_tokens": 40,
                "rollout__slice_tokens": 10,
            },
            False,
        ),
    ],
    ids=["replayed", "restored, with validation", "few places", "agent"],
)
@pytest.mark.usefixtures("stand_ins")
def test_a_run_that_stops_after_every_step_equals_an_unbroken_one(keys, works_again, job, caplog):
    unbroken, resumed = unbroken_and_resumed(job, **keys)
    assert (job.difference(), job.broken_link()) == (None, None)
    assert resumed > unbroken if works_again else resumed == unbroken
    versions = [(step, s["token_versions"]) for step in range(1, 7) for s in job.samples(step)]
    assert any(len(set(own)) > 1 for _, own in versions)
    assert max(step - 1 - min(own) for step, own in versions) <= 3
    assert "no longer equals" not in (job.folder / "run/logs/trainer_0.log").read_text()


@pytest.mark.usefixtures("stand_ins")
def test_short_turns_are_spread_over_the_rounds_too(job):
    class Endless(Environment):
        def step(self, message):
            return "?"

    keys = {"rollout__max_new_tokens": 400, "rollout__slice_tokens": "auto", "train__steps": 3}
    job.train(rewards=[noise], environment__factory=Endless, environment__max_turns=4, **keys)
    for line in job.samples(3):
        pairs = zip(line["token_versions"], line["sampled"], strict=True)
        assert len({version for version, is_sampled in pairs if is_sampled}) > 1
        assert line["length"] <= 100


@pytest.mark.usefixtures("stand_ins")
def test_a_plain_tool_is_not_called_again(models, tmp_path, monkeypatch):
    def add(x: int) -> int:
        """Add.

        Args:
            x: A number.
        """
        DONE["work"] += 1
        return x + 1

    def reply(request, number, seed, earlier):
        text = job.tokenizer.decode(earlier.tolist(), False)
        begun, calls = text.rpartition("assistant\n")[2], text.count("</tool_call>")
        turn = agents.call(x=calls) if calls < number % 4 or "<tool" in begun else "ok"
        turn = begun if begun.endswith("</tool_call>") else turn
        return job.tokenizer.encode((turn + agents.END)[len(begun) :]).ids

    job = agents.make_job(models, tmp_path)
    job.edit(rollout={"slice_tokens": 70, "max_staleness": 3}, train={"steps": 6})
    monkeypatch.setattr("grpojax.training.build.engines.JaxEngine", lambda *_, **__: engine())
    engine = lambda: ScriptedEngine(reply)  # noqa: E731
    unbroken, resumed = unbroken_and_resumed(job, environment__tools=[add])
    assert job.difference() is None and unbroken == resumed > 0


@pytest.mark.usefixtures("stand_ins")
def test_an_episode_that_differs_on_resume_goes_on_from_there_and_the_run_says_so(job):
    starts = itertools.count()

    class Fickle(Game):
        def step(self, message):
            return super().step(message) and "ab"[start]

    for stop in (3, None):
        start = next(starts)
        job.train("run", [noise], environment__factory=Fickle, run__stop_after=stop)
    assert "no longer equals" in (job.folder / "run/logs/trainer_0.log").read_text()
    for sample in (one for step in (4, 5, 6) for one in job.samples(step)):
        replies = [m["content"] for m in sample["messages"] if m["role"] == "user"]
        shown = np.array(sample["completion_ids"])[~np.array(sample["sampled"])]
        letters = [tiny.LETTERS[n - len(tiny.SPECIAL)] for n in shown if n >= len(tiny.SPECIAL)]
        assert letters == [x for reply in replies for x in ("u", reply, "a")]


@pytest.mark.usefixtures("stand_ins")
def test_paused_episodes_and_validation_together_keep_to_max_episodes(job):
    class Counted(Game):
        def reset(self, answer):
            super().reset(answer)
            live.add(self)
            counts.append(len(live))

        def close(self):
            live.discard(self)

    live, counts = set(), []
    keys = {"environment__max_episodes": 4, "data__validation": 3, "validation__every_steps": 1}
    job.train("run", [noise], environment__factory=Counted, **keys)
    assert (max(counts), live) == (4, set())


@pytest.mark.usefixtures("stand_ins")
def test_rows_on_which_every_episode_fails_at_once_fill_no_batch(job):
    class Picky(Game):
        def reset(self, answer):
            super().reset(1 / (answer % 3) and answer)

    job.train("run", [noise], environment__factory=Picky)
    samples = [one for step in range(1, 7) for one in job.samples(step)]
    assert len(samples) == 6 * 8 and None not in {one["reward"] for one in samples}


def test_a_reward_that_needs_open_environments_is_refused(job):
    with pytest.raises(Refusal, match="no checkpoint can hold"):
        job.train("run", [lambda environments: []], environment__factory=Game)


def test_on_a_real_engine_every_branch_has_the_models_own_probabilities(job, models, monkeypatch):
    async def parallel(client, row):
        first = await client.chat(asked := [{"role": "user", "content": row["prompt"]}], (), 20)
        more = ([*asked, first, {"role": "user", "content": letter}] for letter in "xyz")
        await asyncio.gather(*(client.chat(messages, (), 20) for messages in more))

    monkeypatch.setattr(EngineMemory, "cached_groups", lambda *_: 1)
    job.train("run", [noise], environment__agent=parallel, train__steps=1)
    model, samples = naive.load(models()), job.samples(1)
    assert len(samples) == 3 * 8
    for sample in samples:
        wanted = naive.logprobs(model, [(sample["prompt_ids"], sample["completion_ids"])])
        np.testing.assert_allclose(sample["logprobs"], wanted * sample["sampled"], atol=2e-4)
