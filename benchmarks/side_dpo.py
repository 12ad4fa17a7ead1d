"""grpojax's side of the comparison of DPO: the real loop, held before each step."""

import time
from dataclasses import replace
from typing import Any

import grpojax
from benchmarks.job import Driver
from grpojax.records.folder import RunFolder
from grpojax.training import loop


def main() -> None:
    """Train with the job's settings."""
    driver, take_step = Driver(), loop.take_step

    def held_step(step: int, plan: Any, parts: Any, run: Any, *rest: Any) -> None:
        # The step that is left out does all compiling.
        parts.learner.settings = replace(parts.learner.settings, lazy_updates=0)
        driver.wait()
        began, cpu = time.perf_counter(), time.process_time()
        take_step(step, plan, parts, run, *rest)
        run._writing.result()
        seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
        folder = RunFolder.open(driver.job.folder)
        samples = folder.records(f"samples/step_{step:06}.jsonl")
        prompts = [len(sample["prompt_ids"]) for sample in samples]
        driver.answer(
            step=seconds,
            cpu=cpu,
            loss=folder.records("metrics.jsonl")[-1]["loss"],
            shortest_prompt=min(prompts),
            prompt=sum(prompts) / len(samples),
            answer=sum(len(sample["completion_ids"]) for sample in samples) / len(samples),
        )

    loop.take_step = held_step  # type: ignore[assignment]
    grpojax.train(driver.job.config(), overrides={"algorithm.name": "dpo", **driver.job.options})


if __name__ == "__main__":
    main()
