import json
import shutil

import pytest

from grpojax.cli.main import main

HOSTILE = "</script><img src=x onerror='window.ran=1'><!-- RUNS_AS_JSON"


@pytest.mark.slow
def test_the_page_works_offline_and_model_text_stays_text(job, browser_path):
    from playwright.sync_api import sync_playwright

    job.train(data__validation=2, algorithm__kl_coef=0.1)
    job.train("<b>other", train__steps=2)
    samples = [sample | {"completion": HOSTILE, "prompt": HOSTILE} for sample in job.samples(1)]
    job.run().samples(1).write_text("".join(json.dumps(sample) + "\n" for sample in samples))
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
        assert page.locator("figure").count() == 9
        lines = page.locator("figure").first.locator("polyline").all()
        assert [len(line.get_attribute("points").split()) for line in lines] == [3, 2]
        assert job.run().read("proof.json")["chain_head"] in page.inner_text("#proof")
        page.select_option("#step", "1")
        assert page.locator("#groups pre").all_text_contents() == [HOSTILE] * 10
        shown = page.locator("#groups details").first.locator("td:nth-child(2)").all_text_contents()
        assert list(map(float, shown)) == pytest.approx(
            [s["advantage"] for s in samples[:4]], abs=1e-3
        )
        page.select_option("#run", label="<b>other")
        assert page.input_value("#step") == "2"
        assert (page.locator("img").count(), errors, requests) == (0, [], [out.as_uri()])


def test_tensorboard_has_each_step_once_after_a_resume_that_redoes_one(job):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    keys = {"run__loggers": ["tensorboard"], "checkpoint__every_steps": 1}
    job.train(run__stop_after=2, **keys)
    shutil.rmtree(job.run().checkpoint(2))
    metrics = job.train(**keys).metrics
    events = EventAccumulator(str(job.folder / "run/tensorboard")).Reload().Scalars("reward")
    assert [(e.step, e.value) for e in events] == [
        (m["step"], pytest.approx(m["reward"])) for m in metrics
    ]


@pytest.mark.slow
def test_wandb_gets_one_run_across_a_resume(job):
    for step in (2, 3):
        job.train(run__loggers=["wandb"], run__stop_after=step)
    stores = sorted(job.folder.glob("run/wandb/offline-run-*/*.wandb"))
    assert [store.name for store in stores] == [f"run-{job.run().manifest()['run_id']}.wandb"] * 2
    assert all(b"rewards/digits/mean" in store.read_bytes() for store in stores)
