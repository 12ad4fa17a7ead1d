import json
import re

import pytest

from grpojax.cli.main import main
from grpojax.records import report
from grpojax.records.folder import samples_name
from grpojax.training.build import engines
from tests import agents, numpy_learner
from tests.scripted_engine import ScriptedEngine

HOSTILE = "</script><img src=x onerror='window.ran=1'><!-- RUNS_AS_JSON"


@pytest.mark.slow
def test_the_page_works_offline_and_model_text_stays_text(job, browser_path):
    from playwright.sync_api import sync_playwright

    def own(completions, log_metric):
        log_metric("my_count", 7)
        return [0.5] * len(completions)

    keys = {"data__validation": 2, "algorithm__kl_coef": 0.1, "validation__every_steps": 2}
    job.train(rewards=[f"{job.folder}/rewards.py:digits", own], **keys)
    job.train("<b>other", train__steps=2)
    samples = [sample | {"completion": HOSTILE, "prompt": HOSTILE} for sample in job.samples(1)]
    (job.run().path / samples_name(1)).write_text(
        "".join(json.dumps(sample) + "\n" for sample in samples)
    )
    out = job.folder / "page.html"
    assert (
        main(["report", str(job.folder / "run"), str(job.folder / "<b>other"), "--out", str(out)])
        == 0
    )

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path).new_page()
        errors = []
        requests = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(out.as_uri())
        visible = {one.get_attribute("data-metric") for one in page.locator("figure:visible").all()}
        assert visible >= {"rewards/own/mean", "validation/rewards/digits/mean", "my_count", "kl"}
        assert visible >= {"completions/clipped_ratio", "learning_rate"}
        assert not visible & {"tokens/computed", "time/reward", "time/rewards/own"}
        lines = page.locator("figure").first.locator("polyline").all()
        assert [len(line.get_attribute("points").split()) for line in lines] == [3, 2]
        head = job.run().read("proof.json")["chain_head"]
        assert head in page.text_content("#hashes")
        assert head not in page.inner_text("body")
        differences = page.inner_text("#differences")
        assert "train.steps\t3\t2" in differences
        assert "rollout.group_size" not in differences
        assert page.locator("#seconds .bar").count() == 2

        page.select_option("#row", "1")
        kept = [job.run().records(f"validation/step_00000{n}.jsonl")[1] for n in (0, 2, 3)]
        assert page.locator("#answers td:first-child").all_text_contents() == ["0", "2", "3"]
        assert page.locator("#answers pre").all_text_contents() == [
            kept[0]["prompt"],
            str(kept[0]["answer"]),
            *(line["completion"] for line in kept),
        ]
        page.select_option("#step", "1")
        assert page.locator("#groups pre").all_text_contents() == [
            text for first in samples[::4] for text in (HOSTILE, first["answer"], *[HOSTILE] * 4)
        ]
        shown = page.locator("#groups details").first.locator("td:first-child").all_text_contents()
        assert list(map(float, shown)) == pytest.approx(
            [s["advantage"] for s in samples[:4]], abs=1e-3
        )
        assert "truncation, from step 1" in page.inner_text("#findings")

        stored = [line | {"step": step} for step in (1, 2, 3) for line in job.samples(step)]
        rewards = page.locator("#groups td:nth-child(2)")
        page.select_option("#order", label="highest reward")
        groups = [sorted((x["reward"] for x in samples[n : n + 4]), reverse=True) for n in (0, 4)]
        wanted = [x for group in sorted(groups, key=sum, reverse=True) for x in group]
        assert list(map(float, rewards.all_text_contents())) == wanted
        word = max((line["completion"] for line in job.samples(3)), key=len)
        page.fill("#search", word.upper())
        assert page.locator("#groups td:last-child").all_text_contents() == [word]
        [line] = [line for line in stored if line["completion"] == word]
        assert f"Row {line['row_id']}, from {line['origin']}" in page.inner_text("#groups")
        page.click("#groups button")
        assert rewards.count() == sum(one["row_id"] == line["row_id"] for one in stored)
        page.locator("#findings button").first.click()
        assert (page.input_value("#step"), page.input_value("#search")) == ("1", "")

        page.select_option("#run", label="<b>other")
        assert page.input_value("#step") == "2"
        assert (page.locator("img").count(), errors, requests) == (0, [], [out.as_uri()])


def test_a_long_run_is_thinned_to_a_small_page_that_keeps_its_ends_and_its_means(job):
    [record, *_] = job.train(data__validation=2).metrics
    run, [sample, *_], long = job.run(), job.samples(1), "é<" * 2000
    lines = (json.dumps(record | {"step": n, "reward": n % 2}) + "\n" for n in range(1, 8001))
    (run.path / "metrics.jsonl").write_text("".join(lines))
    [held_out, *_] = run.records("validation/step_000000.jsonl")
    for step in range(1, 101):
        groups = (sample | {"group": n // 2, "completion": long} for n in range(8))
        (run.path / samples_name(step)).write_text(
            "".join(json.dumps(line) + "\n" for line in groups)
        )
        rows = (
            held_out | {"row_id": n, "source": "ab"[n > 15], "completion": long} for n in range(20)
        )
        (run.path / samples_name(step, "validation")).write_text(
            "".join(json.dumps(row) + "\n" for row in rows)
        )

    page = report.page([run])
    assert len(page.encode()) < 7e6
    [shown] = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])
    assert shown["curves"]["reward"] == [[n, 0.5] for n in range(20, 8001, 20)]
    assert {"1", "100"} < shown["samples"]["steps"].keys()
    rows = shown["validation"]["rows"]
    assert {row["source"] for row in rows} == {"a", "b"}
    assert {len(row["steps"]) for row in rows} == {15}  # Step 0 had other rows.


@pytest.mark.slow
def test_an_episode_is_shown_turn_by_turn_with_tool_text_as_text(
    models, tmp_path, monkeypatch, browser_path
):
    from playwright.sync_api import sync_playwright

    def echo(text: str) -> str:
        """Echo.

        Args:
            text: Anything.
        """
        return text

    job = agents.make_job(models, tmp_path)
    agents.script(
        monkeypatch, job, ["<think>Hm.</think>" + agents.call("echo", text=HOSTILE), "Done."]
    )
    job.train(environment__tools=[echo], data__validation=1)
    assert main(["report", str(tmp_path / "run"), "--out", str(tmp_path / "page.html")]) == 0
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path).new_page()
        page.goto((tmp_path / "page.html").as_uri())
        for section in ("#groups", "#answers"):
            turns = page.locator(f"{section} td:last-child").first
            assert turns.locator("b").all_text_contents() == ["assistant", "tool echo", "assistant"]
            call = f'echo({{"text":{json.dumps(HOSTILE)}}})'
            assert turns.locator("pre").all_text_contents() == ["Hm.", call, HOSTILE, "Done."]
        assert page.locator("img").count() == 0


FORKING = """
async def agent(client, row):
    asked = [{"role": "user", "content": row["prompt"]}]
    first = await client.chat(asked)
    await client.chat([{"role": "user", "content": "<b>help</b>"}])
    await client.chat([*asked, first, {"role": "user", "content": "<img src=x>"}])

def own(solution_str, **_):
    return len(solution_str)
"""


@pytest.mark.slow
def test_readers_count_episodes_and_the_page_shows_their_branches(
    models, tmp_path, monkeypatch, browser_path, capsys
):
    from playwright.sync_api import sync_playwright

    def reply(request, number, seed, earlier):
        read = job.tokenizer.decode([*request.prompt, *earlier])
        said = "last" if "img" in read else "helped" if "help" in read else "first"
        return job.tokenizer.encode(said + "!" * (seed % 3) + agents.END).ids

    job = agents.make_job(models, tmp_path)
    numpy_learner.stand_in(monkeypatch.setattr)
    monkeypatch.setattr(engines, "JaxEngine", lambda *_, **__: ScriptedEngine(reply))
    (tmp_path / "own.py").write_text(FORKING)
    job.edit(environment={"tools": [], "agent": "own.py:agent"}, rewards=["own.py:own"])
    job.train(rollout__prompts_per_step=2, run__keep_groups=1)
    lines = job.samples(1)
    assert [(line["episode"], line["branch"]) for line in lines] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert [line["reward"] for line in lines[::2]] == [len(x["completion"]) for x in lines[::2]]
    assert job.broken_link() is None

    capsys.readouterr()
    file = str(job.run().path / samples_name(1))
    assert main(["score", file, "--reward", f"{tmp_path}/own.py:own"]) == 0
    scored = map(json.loads, capsys.readouterr().out.splitlines())
    assert [one["reward"] for one in scored] == [line["reward"] for line in lines[::2]]

    assert main(["report", str(tmp_path / "run"), "--out", str(tmp_path / "page.html")]) == 0
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path).new_page()
        page.goto((tmp_path / "page.html").as_uri())
        assert page.locator("#groups td:last-child").count() == 2
        parent, helper = page.locator("#groups td:last-child").first.locator(".branch").all()
        assert "turns 1, 3" in parent.text_content() and "<b>help</b>" in helper.text_content()
        marked = parent.locator("pre mark").all_text_contents()
        assert [text.replace("!", "") for text in marked] == [
            f"first{agents.END}",
            f"last{agents.END}",
        ]
        assert "<img src=x>" in parent.text_content() and page.locator("img").count() == 0
