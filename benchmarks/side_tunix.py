"""Tunix's side of the comparison, for models of Llama's layout, in an environment of its own."""

import json
import time
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer
from tunix.models.llama3.model import ModelConfig
from tunix.models.llama3.params import create_model_from_safe_tensors
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rl_cluster import ClusterConfig, RLCluster, RLTrainingConfig, Role
from tunix.rl.rollout.base_rollout import RolloutConfig

from benchmarks.job import Driver, matmul_rate, noise


class Turns(GRPOLearner):
    """Holds each step until the driver asks for it, and times it. It scores with `noise`."""

    def __init__(self, driver: Driver, cluster: RLCluster, algorithm: GRPOConfig) -> None:
        self._ids: list[list[int]] = []
        self._rollout = 0.0
        super().__init__(cluster, algorithm, lambda **_: noise(self._ids))
        self._driver, generate = driver, cluster.generate

        def timed(*arguments: Any, **keywords: Any) -> Any:
            """A step's completions are sampled in one call."""
            began, output = time.perf_counter(), generate(*arguments, **keywords)
            self._rollout = time.perf_counter() - began
            self._ids = [ids.tolist() for ids in output.tokens]
            return output

        cluster.generate = timed

    def _run_global_step(self, *arguments: Any) -> None:
        self._driver.wait()
        matrix = jax.random.normal(jax.random.key(0), (2048, 2048), self._driver.job.dtype)
        rate = matmul_rate(lambda: (matrix @ matrix).block_until_ready(), len(matrix))
        began = time.perf_counter()
        super()._run_global_step(*arguments)
        jax.block_until_ready(nnx.state(self.rl_engine.actor_trainer.model))
        seconds = time.perf_counter() - began
        self._driver.answer(
            step=seconds,
            rollout=self._rollout,
            train=seconds - self._rollout,
            publish=0.0,
            tokens=sum(map(len, self._ids)),
            matmul_rate=rate,
            device_bytes=0,
        )


def model_config(folder: str) -> ModelConfig:
    """Read a Hugging Face config. Tunix itself knows models only by their names."""
    config = json.loads(Path(folder, "config.json").read_text())
    return ModelConfig(
        num_layers=config["num_hidden_layers"],
        vocab_size=config["vocab_size"],
        embed_dim=config["hidden_size"],
        hidden_dim=config["intermediate_size"],
        num_heads=config["num_attention_heads"],
        head_dim=config["hidden_size"] // config["num_attention_heads"],
        num_kv_heads=config["num_key_value_heads"],
        rope_theta=config["rope_theta"],
        norm_eps=config["rms_norm_eps"],
        weight_tying=config["tie_word_embeddings"],
    )


def main() -> None:
    """Train with the job's settings. Its options go to `RLTrainingConfig`."""
    driver = Driver()
    job, count = driver.job, driver.job.prompts_per_step
    patterns = ["*.json", "model.safetensors"]
    folder = snapshot_download(job.model, revision=job.revision, allow_patterns=patterns)
    # Tunix masks whatever equals the padding, which in SmolLM2's own settings also ends each turn.
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>")
    render = partial(tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True)
    prompts = [render(json.loads(row)["prompt"]) for row in Path(job.data).read_text().splitlines()]
    longest = max(map(len, tokenizer(prompts).input_ids)) + 1
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
    config = ClusterConfig(
        role_to_mesh=dict.fromkeys([Role.ACTOR, Role.REFERENCE, Role.ROLLOUT], mesh),
        training_config=RLTrainingConfig(
            actor_optimizer=optax.chain(
                optax.clip_by_global_norm(1), optax.adam(job.learning_rate)
            ),
            max_steps=job.steps,
            eval_every_n_steps=job.steps + 1,
            mini_batch_size=count,
            rollout_micro_batch_size=count,
            **job.options,
        ),
        rollout_config=RolloutConfig(
            max_tokens_to_generate=job.max_new_tokens,
            max_prompt_length=longest,
            kv_cache_size=longest + job.max_new_tokens,
            temperature=1.0,
            seed=job.seed,
        ),
    )
    algorithm = GRPOConfig(num_generations=job.group_size, beta=0.0, loss_agg_mode="token-mean")
    with jax.set_mesh(mesh):
        model = create_model_from_safe_tensors(folder, model_config(folder), mesh, job.dtype)
    cluster = RLCluster(actor=model, tokenizer=tokenizer, cluster_config=config)
    steps = [{"prompts": np.array(prompts[n : n + count])} for n in range(0, len(prompts), count)]
    Turns(driver, cluster, algorithm).train(steps)


if __name__ == "__main__":
    main()
