"""`grpojax serve`, on a run whose rows, tools and rewards are gone."""

import gc
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import openai
import pytest

import grpojax
from grpojax.cli.main import main
from grpojax.rollout.conversation import Conversation
from grpojax.training.serving import serve
from grpojax.types import Branch
from tests import agents
from tests.served import ChatAgent, MessagesAgent, on_loop
from tests.tiny import grpojax_command

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def job(models, tmp_path_factory):
    """Its `greedy` has what `eval` says to each row, before training and after it."""
    job = agents.make_job(models, tmp_path_factory.mktemp("served"))
    job.edit(environment={"tools": []}, rewards=["rewards.py:digits"])
    job.edit(rollout={"max_new_tokens": 16, "group_size": 8}, train={"learning_rate": 0.003})
    job.train()
    keys, job.greedy = {"data.validation": job.folder / "rows.jsonl"}, []
    for step in (0, 1):
        figures = grpojax.evaluate(job.run().path, step=step, overrides=keys)
        lines = map(json.loads, Path(figures["completions"]).read_text().splitlines())
        job.greedy.append({line["prompt"]: line["completion"] for line in lines})
    for name in ("rows.jsonl", "rewards.py", "tools.py"):
        (job.folder / name).unlink()
    return job


def test_it_answers_concurrent_requests_with_the_steps_weights_until_ctrl_c(job):
    before, after = job.greedy
    assert before != after and len(set(after.values())) > 3, ascii(after.values())
    server = grpojax_command("serve", job.run().path, "rollout.temperature=1e-6")
    try:
        assert "Serving step 1" in server.stdout.readline()
        keys = dict(re.findall(r"(\w+)=(\S+)", server.stdout.readline() + server.stdout.readline()))
        ours = openai.OpenAI(base_url=keys["OPENAI_BASE_URL"], api_key=keys["OPENAI_API_KEY"])
        theirs = anthropic.Anthropic(
            base_url=keys["ANTHROPIC_BASE_URL"], api_key=keys["ANTHROPIC_API_KEY"]
        )
        questions = [re.search(r"\d \+ \d+\?", prompt)[0] for prompt in after] * 3
        with ThreadPoolExecutor(len(questions)) as pool:
            answers = pool.map(lambda x: ours.responses.create(model="m", input=x), questions)
            assert [answer.output_text for answer in answers] == [*after.values()] * 3
        asked = [{"role": "user", "content": questions[0]}]
        short = theirs.messages.create(model="m", messages=asked, max_tokens=2)
        assert (short.usage.output_tokens, short.stop_reason) == (2, "max_tokens")
        pairs = zip(questions, after.values(), strict=False)
        question, whole, stop = next((q, a, x) for q, a in pairs for x in a[:8] if x.isascii())
        asked = [{"role": "user", "content": question}]
        cut = theirs.messages.create(
            model="m", messages=asked, max_tokens=16, stop_sequences=[stop]
        )
        assert (cut.content[0].text, cut.stop_sequence) == (whole.partition(stop)[0], stop)
        assert cut.usage.output_tokens < 16
        server.send_signal(signal.SIGINT)
        assert not any(server.communicate(timeout=60)) and server.returncode == 0
    finally:
        server.kill()


def test_nothing_is_kept_of_a_request_that_was_answered_or_refused(job, monkeypatch, request):
    def count():
        gc.collect()
        return sum(type(one) in (Conversation, Branch) for one in gc.get_objects())

    def use(access):
        try:
            before = count()
            for _ in range(20):
                assert ChatAgent(access).say(tools=[])[0] == "Yes."
            with pytest.raises(anthropic.BadRequestError, match="too long"):
                MessagesAgent(access).say(tools=[], system="word " * 100)
            return on_loop(count) - before
        finally:
            signal.raise_signal(signal.SIGTERM)

    agents.script(monkeypatch, job, ["Yes."])
    usual = signal.signal(signal.SIGTERM, lambda *_: None)  # In case the server has failed.
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, usual))
    with ThreadPoolExecutor(1) as pool:
        used = []
        serve(job.run(), "0", 0, {}, False, lambda _, access: used.append(pool.submit(use, access)))
        assert used[0].result() == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["--step", "9"], "no checkpoint of step 9"), (["--port", "70000"], "port 70000")],
)
def test_a_bad_step_or_port_is_refused(job, capsys, words, cause):
    assert main(["serve", str(job.run().path), *words]) == 2
    assert cause in capsys.readouterr().err
