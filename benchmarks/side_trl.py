"""TRL's side of the comparison. It runs in an environment of its own."""

import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, Image
from transformers import AutoProcessor, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.job import GRANITE, ONE_TILE, REWARDS, SMOLVLM, Driver, Job, matmul_rate

ON_GPU = torch.cuda.is_available()


def now() -> float:
    """Read the clock once the device is idle."""
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def torch_rate(dtype: torch.dtype) -> float:
    """Measure the rate of a large square product."""
    size = 8192 if ON_GPU else 2048
    matrix = torch.randn(size, size, dtype=dtype, device="cuda" if ON_GPU else "cpu")
    return matmul_rate(lambda: (torch.mm(matrix, matrix), now()), size)


class Turns(TrainerCallback):
    """Holds each step until the driver asks for it, and times it."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.rate = 0.0

    def reward(self, **batch: Any) -> list[float]:
        """Score a batch. TRL calls this between generation and training, which splits the step."""
        self.generated = now()
        self.tokens = sum(map(len, batch["completion_ids"]))
        self.rewards = REWARDS[self.driver.job.reward](**batch)
        return self.rewards

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.driver.wait()
        self.rate = torch_rate(getattr(torch, self.driver.job.dtype))
        self.began = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        ended = now()
        self.driver.answer(
            step=ended - self.began,
            rollout=self.generated - self.began,
            train=ended - self.generated,
            publish=0.0,
            tokens=self.tokens,
            reward=sum(self.rewards) / len(self.rewards),
            matmul_rate=self.rate,
            device_bytes=torch.cuda.max_memory_allocated() if ON_GPU else 0,
        )


def common_settings(job: Job, batch: int) -> dict[str, Any]:
    """Give what every trainer of TRL's is told, for steps of `batch` completions or pairs."""
    options = {"per_device_train_batch_size": 8, "gradient_checkpointing": False, **job.options}
    dtype = job.dtype if job.lora_rank else "float32"
    return {
        "output_dir": job.folder,
        "model_init_kwargs": {"dtype": dtype, "revision": job.revision},
        "bf16": job.dtype == "bfloat16",
        "use_cpu": not ON_GPU,
        "gradient_accumulation_steps": batch // options["per_device_train_batch_size"],
        "max_steps": job.steps,
        "learning_rate": job.learning_rate,
        "lr_scheduler_type": "constant",
        "seed": job.seed,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **options,
    }


def main() -> None:
    """Train with the job's settings."""
    driver = Driver()
    job, turns = driver.job, Turns(driver)
    settings = common_settings(job, job.prompts_per_step * job.group_size)
    if job.model == GRANITE:
        settings["router_aux_loss_coef"] = 0.0
    config = GRPOConfig(
        num_generations=job.group_size,
        max_completion_length=job.max_new_tokens,
        temperature=1.0,
        beta=0.0,
        loss_type="dapo",
        shuffle_dataset=False,
        **settings,
    )
    rows = Dataset.from_json(job.data, cache_dir=str(Path(job.folder) / "cache"))
    lora = None
    if rank := job.lora_rank:
        from peft import LoraConfig

        # PEFT would give experts adapters too, which is work that grpojax does not do.
        targets = [f"{name}_proj" for name in "qkvo"] if job.model == GRANITE else "all-linear"
        lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets)
    parts = {"callbacks": [turns], "peft_config": lora}
    if job.model == SMOLVLM:
        rows = rows.cast_column("image", Image())
        parts["processing_class"] = AutoProcessor.from_pretrained(
            job.model, revision=job.revision, padding_side="left", **ONE_TILE
        )
    trainer = GRPOTrainer(job.model, [turns.reward], config, train_dataset=rows, **parts)
    if job.model == SMOLVLM:  # The tower is frozen on both sides.
        trainer.model.model.vision_model.requires_grad_(False)
        trainer.model.model.connector.requires_grad_(False)
    trainer.train()


if __name__ == "__main__":
    main()
