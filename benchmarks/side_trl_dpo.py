"""TRL's side of the comparison of DPO. It runs in an environment of its own."""

import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import DPOConfig, DPOTrainer

from benchmarks.job import Driver
from benchmarks.side_trl import common_settings, now


class Turns(TrainerCallback):
    """Holds each step until the driver asks for it, and times it."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.driver.wait()
        self.began, self.cpu = now(), time.process_time()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.times = {"step": now() - self.began, "cpu": time.process_time() - self.cpu}

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            self.driver.answer(**self.times, loss=logs["loss"])


def main() -> None:
    """Train with the job's settings."""
    driver = Driver()
    job = driver.job
    settings = common_settings(job, job.prompts_per_step)
    config = DPOConfig(**settings, max_length=None, logging_steps=1)
    config.train_sampling_strategy = "sequential"
    rows = Dataset.from_json(job.data, cache_dir=str(Path(job.folder) / "cache"))
    DPOTrainer(job.model, args=config, train_dataset=rows, callbacks=[Turns(driver)]).train()


if __name__ == "__main__":
    main()
