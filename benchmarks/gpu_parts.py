"""The parts of `python -m benchmarks.gpu`. Each yields results, or raises a RuntimeError.

The models have real shapes and random weights. Whatever uses the GPU does so in a process of its
own, so that it has the whole GPU, and so that a crash or a hang ends that part alone.
"""

import importlib.metadata
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.job import Job
from benchmarks.models import MODELS
from benchmarks.sides import ROOT, side
from grpojax.cli.doctor import jobs, random_model
from grpojax.engines.jax.sizes import TOKENS_A_CALL
from grpojax.learner.kernels import OPERATIONS, TOLERANCE
from grpojax.models.spec import text_config
from grpojax.placement.gpus import GIB, KINDS, Gpu
from grpojax.placement.process import usable_gpus
from grpojax.records.audit import first_difference
from grpojax.records.folder import RunFolder

Result = dict[str, Any]
"""Figures, and under `summary` a sentence for the terminal."""
Steps = list[dict[str, Any]]
LORA_RANK, SPEED_AIM = 16, 3


def cut_down(name: str, times: int) -> dict[str, Any]:
    """Divide a model's layers and vocabulary alike, so that the head keeps its share of work."""
    config = dict(text_config(MODELS[name]))
    config["num_hidden_layers"] //= times
    config["vocab_size"] = config["vocab_size"] // times // 128 * 128
    return config


SHAPES = {
    "0.6B": MODELS["Qwen/Qwen3-0.6B"],
    "4B": MODELS["Qwen/Qwen3-4B"],
    "dense": cut_down("Qwen/Qwen3-4B", 2),
    "experts": cut_down("Qwen/Qwen3-30B-A3B", 12),
    "qwen3.5": cut_down("Qwen/Qwen3.5-9B", 4),
}
"""With Adam's state, those that are cut down leave an H100 room for rows of a real job's length."""
_HYBRID = random_model.config_of("qwen3_5_moe_text", hidden=256, layers=4) | {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
"""A small model that has every operation of the kernels' table."""


@dataclass
class Bench:
    """What the parts share. `small` shrinks the models and the batches until a CPU can run them.

    `earlier` has the parts of the results file. `deadline` is the running part's.
    """

    folder: Path
    gpu: Gpu | None
    small: bool
    steps: int
    has_wheels: bool
    earlier: Mapping[str, Mapping[str, Any]]
    deadline: float = 0

    def job(self, name: str, model: Mapping[str, Any], limit: int, groups: int = 8) -> Job:
        """Describe groups of 8 completions of prompts of 120 tokens, and write the model."""
        folder, data = self.folder / "model", self.folder / "rows.jsonl"
        groups, tokens = (2, limit // 32) if self.small else (groups, limit)
        random_model.save(folder, model, "bfloat16")
        rows = ({"prompt": f"{n:04} " * 24} for n in range(groups * (self.steps + 2)))
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        run, shape = str(self.folder / name.replace(".", "_")), (groups, 8, tokens, self.steps + 1)
        return Job(run, str(data), *shape, "bfloat16", "noise", 1e-6, 0, {}, str(folder))

    def answers(self, name: str, job: Job) -> Generator[dict[str, Any], None, None]:
        """Start a side, and yield its answers for as long as they are asked for."""
        python = sys.executable if self.has_wheels else None
        with side(name, job, self.seconds_left(), alone=True, python=python) as running:
            while True:
                yield running.step()

    def measured(self, name: str, job: Job) -> Steps:
        """Take a side's steps, and leave out the first, which compiles."""
        with closing(self.answers(name, job)) as answers:
            return list(islice(answers, 1, job.steps))

    def seconds_left(self) -> float:
        """Give the running part's time."""
        return self.deadline - time.monotonic()


def take_gpu() -> Gpu | None:
    """Have every child use the first GPU alone, and no network."""
    gpu = next(iter(usable_gpus()), None)
    os.environ |= {"HF_HUB_OFFLINE": "1"} | ({"CUDA_VISIBLE_DEVICES": gpu.id} if gpu else {})
    return gpu


def versions() -> dict[str, str]:
    """Give the versions of the libraries that the figures depend on."""
    installed = {found.name for found in importlib.metadata.distributions()}
    return {n: importlib.metadata.version(n) for n in ("jax", "torch", "trl") if n in installed}


def kernels(operation: str, bench: Bench) -> Iterator[Result]:
    """Try an operation's kernels at a real model's sizes, as each run does at its start."""
    kind = bench.gpu.kind if bench.gpu else KINDS["H100"]
    models = [_HYBRID] if bench.small else [SHAPES[key] for key in ("dense", "experts", "qwen3.5")]
    told = {"operation": operation, "models": models, "capability": kind and kind.capability}
    job = Job(str(bench.folder / operation), "", 0, 0, 0, 0, "bfloat16", "", 0, 0, told)
    wrong = []
    with closing(bench.answers("kernels", job)) as answers:
        if not (count := next(answers)["kernels"]):
            yield {"summary": "No kernel serves this GPU."}
        for found in islice(answers, count):
            what = f"{found['kernel']} for {found['family']}"
            if "fault" in found:
                summary = f"{what} does not run: {found['fault']}"
            else:
                summary = (
                    f"{what} is off by {found['error']:.4f} ({TOLERANCE} is allowed). Finding "
                    f"that out took {found['seconds']:.0f} s"
                )
            if "fault" in found or not found["error"] < TOLERANCE:
                wrong.append(what)
            yield found | {"summary": summary}
    if wrong:
        raise RuntimeError(f"Runs would fall back from {'; '.join(wrong)}.")


def resume(model: Mapping[str, Any], bench: Bench) -> Iterator[Result]:
    """Stop a run of the real command and resume it. It must end as an unbroken one does."""
    folder = bench.folder / f"resume_{model['model_type']}"
    usual = jobs.Job.usual({"rollout.engine": "jax", "model.dtype": "bfloat16"})
    config = replace(usual, model=model).small(folder, devices=1)
    tree = config.model_dump(mode="json", exclude_defaults=True)
    (folder / "job.yaml").write_text(json.dumps(tree | {"rewards": ["benchmarks.job:noise"]}))

    def train(name: str, *words: str) -> RunFolder:
        command = "-m", "grpojax", "train", folder / "job.yaml", f"run.dir={folder / name}", *words
        _run([sys.executable, *command], bench.seconds_left())
        return RunFolder.open(folder / name)

    stopped = train("broken", f"run.stop_after={jobs.STEPS - 1}")
    gap = max(record["sampling/logprob_gap"] for record in stopped.records("metrics.jsonl"))
    summary = f"Trained and stopped. The engine and the learner differ by {gap:.1e}."
    yield {"logprob_gap": gap, "summary": summary}
    resumed = train("broken")
    yield {"steps": (steps := resumed.saved_steps()[-1]), "summary": f"Resumed, to step {steps}."}
    if difference := first_difference(resumed, train("unbroken")):
        raise RuntimeError(f"The resumed run is not the unbroken one: {difference}")
    yield {"is_exact": True, "summary": "It equals an unbroken run, bit for bit."}


def learner(
    shape: str, aim: float | None, bench: Bench, limit: int = 2048, deterministic: bool = False
) -> Iterator[Result]:
    """Train all weights on about 70,000 tokens, in ragged completions of about half the `limit`."""
    model = random_model.small_version(SHAPES[shape]) if bench.small else SHAPES[shape]
    job = bench.job(f"learner_{shape}", model, limit, groups=16_384 // limit)
    job = replace(job, options={"rollout.engine": "jax", "run.deterministic": deterministic})
    steps = bench.measured("learner", job)
    seconds, last = _median(steps, "step"), steps[-1]
    rate = last["operations"] / seconds
    figures = {
        "tokens_a_second": last["tokens"] / seconds,
        "utilization": rate / last["peak"] if last["peak"] else None,
        "aim": aim,
        "share_of_matmul_rate": rate / _median(steps, "matmul_rate"),
    }
    of_peak = f"{figures['utilization']:.1%}" if last["peak"] else "unknown"
    of_peak += f" (the aim on an H100 is {aim:.0%})" if aim else ""
    summary = (
        f"{figures['tokens_a_second']:,.0f} tokens/s, utilization {of_peak}, "
        f"{figures['share_of_matmul_rate']:.1%} of a large product's rate, in {_memory(last)} "
        f"of a planned {last['planned_bytes'] / GIB:.1f} ({last['settings']})"
    )
    yield figures | {"steps": steps, "summary": summary}


def decoding(shape: str, bench: Bench) -> Iterator[Result]:
    """Prefill 64 completions of 2,048 tokens and go on, with our kernels and without."""
    model = random_model.small_version(SHAPES[shape]) if bench.small else SHAPES[shape]
    job, found = bench.job(f"decoding_{shape}", model, 2048), []
    for plain in False, True:
        with closing(bench.answers("engine", replace(job, options={"plain": plain}))) as answers:
            first, *steps = islice(answers, job.steps)
        call = _median(steps, "step")
        found.append({"prefill": first["step"] - call, "token": call / TOKENS_A_CALL})
        summary = "{prefill:.2f} s to prefill, and {:.2f} ms for each further token, with {}"
        summary = summary.format(1e3 * found[-1]["token"], first["kernels"], **found[-1])
        yield found[-1] | {"steps": steps, "summary": summary}
    speeds = {key: found[1][key] / found[0][key] for key in found[0]}
    summary = "The kernels give {prefill:.1f} × the speed in the prefill, and then {token:.1f} ×"
    yield speeds | {"summary": summary.format(**speeds)}


def whole_steps(name: str, shape: str, bench: Bench) -> Iterator[Result]:
    """Sample 256 tokens and train, on one side. At 4B both train adapters, or TRL would not fit."""
    model, rank = SHAPES[shape], LORA_RANK if shape == "4B" else 0
    if bench.small:  # Most ids then still lie past the tokenizer's, as they do at the real size.
        model = random_model.config_of() | {"vocab_size": model["vocab_size"]}
    options = {"rollout.engine": "jax"} if name == "grpojax" else {}
    job = replace(bench.job(f"{name}_{shape}", model, 256), lora_rank=rank, options=options)
    if not bench.gpu:  # Without AVX-512, torch multiplies in bfloat16 80 times slower.
        job = replace(job, dtype="float32")
    steps = bench.measured(name, job)
    figures = {key: _median(steps, key) for key in ("step", "rollout", "train", "tokens")}
    summary = "{step:.2f} s a step (rollout {rollout:.2f}, train {train:.2f})".format(**figures)
    summary += f" in {_memory(steps[-1])}{', with LoRA' if rank else ''}"
    yield figures | {"steps": steps, "summary": summary}

    other = bench.earlier.get(f"{'trl' if name == 'grpojax' else 'steps'}-{shape}", {})
    if other.get("status") == "done":
        sides = figures, other["results"][0]
        ours, theirs = sides if name == "grpojax" else reversed(sides)
        speed, tokens = theirs["step"] / ours["step"], ours["tokens"] / theirs["tokens"]
        summary = (
            f"grpojax has {speed:.2f} × TRL's speed (the aim on an H100 is {SPEED_AIM}), on "
            f"{tokens:.2f} × its tokens"
        )
        yield {"speed": speed, "aim": SPEED_AIM, "tokens": tokens, "summary": summary}


PARTS: dict[str, Callable[[Bench], Iterator[Result]]] = {
    **{f"kernels-{operation}": partial(kernels, operation) for operation in OPERATIONS},
    "resume": partial(resume, random_model.config_of(hidden=256)),
    "learner-dense": partial(learner, "dense", 0.55),
    "learner-experts": partial(learner, "experts", 0.35),
    "learner-qwen3.5": partial(learner, "qwen3.5", None),
    "learner-long": partial(learner, "dense", None, limit=16_384),
    "steps-0.6B": partial(whole_steps, "grpojax", "0.6B"),
    "trl-0.6B": partial(whole_steps, "trl", "0.6B"),
    "resume-hybrid": partial(resume, _HYBRID),
    "steps-4B": partial(whole_steps, "grpojax", "4B"),
    "trl-4B": partial(whole_steps, "trl", "4B"),
    "learner-deterministic": partial(learner, "dense", None, deterministic=True),
    "learner-long-deterministic": partial(learner, "dense", None, limit=16_384, deterministic=True),
    "decoding-0.6B": partial(decoding, "0.6B"),
    "decoding-experts": partial(decoding, "experts"),
}
"""The most valuable come first."""


def _run(command: list[Any], seconds: float) -> None:
    joined: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        subprocess.run(command, cwd=ROOT, timeout=seconds, check=True, **joined)
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as failure:
        said = (failure.output or b"").decode(errors="replace")
        raise RuntimeError(f"{failure}\n{said[-3000:]}") from None


def _median(steps: Steps, key: str) -> float:
    return float(statistics.median(step[key] for step in steps))


def _memory(step: Mapping[str, Any]) -> str:
    return f"{(step['device_bytes'] or step['host_bytes']) / GIB:.1f} GiB"
