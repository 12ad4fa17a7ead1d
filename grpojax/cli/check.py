"""The check command: everything that train would refuse, and the plan that it would follow."""

import json
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax

from grpojax.algorithms.own_loss import check_elementwise
from grpojax.config.loading import load, parse_overrides
from grpojax.config.schema import Config
from grpojax.planning import identity
from grpojax.planning.compiling import compile_update
from grpojax.planning.gpus import GIB, Gpu, imagined
from grpojax.planning.hardware import Hardware, fit
from grpojax.planning.memory import MemoryPlan
from grpojax.planning.plan import ModelFiles, PythonObjects, make_plan, read_model
from grpojax.records import console
from grpojax.records.folder import RunFolder
from grpojax.samples import digest_each
from grpojax.text import printable
from grpojax.training.metric_check import check_metrics


def check_command(args: Namespace) -> int:
    """Check a config, and print its plan."""
    config = load(args.config, parse_overrides(args.overrides))
    with console.logging_to(console.terminal(quiet=True)):
        facts = _facts(config, imagined(args.devices) if args.devices else [], args.compile)
    if args.json:
        print(json.dumps(facts))
        return 0
    for name, value in facts.items():
        if name in ("bytes_per_device", "compiled"):
            sizes = (
                f"{part.replace('_', ' ')} {size / GIB:.2f} GB" for part, size in value.items()
            )
            value = ", ".join(sizes)
        elif name == "host_bytes":
            value = f"{value / GIB:.2f} GB"
        print(
            printable(
                f"{name.replace('_', ' ') + ':':<23}{chr(10) * (name == 'first_prompt')}{value}"
            )
        )
    return 0


def _facts(config: Config, gpus: list[Gpu], compiles: bool) -> dict[str, Any]:
    if gpus:
        read, source, spec = read_model(config)
        if not (
            source.model / "tokenizer.json"
        ).exists():  # config.json alone gives the memory plan.
            memory_plan = fit(read, spec, config.data.max_prompt_tokens, Hardware(gpus, True), {})
            return _memory(memory_plan, compiles)
    plan, folder = make_plan(config, imagined=gpus), RunFolder(Path(config.run.dir))
    check_metrics(plan)
    jax.config.update("jax_platforms", "cpu")  # A check takes no GPU.
    check_elementwise(plan.memory_plan.own_loss)
    if folder.has_trained() and not gpus:
        entry = identity.describe_start(
            plan, ModelFiles.find(plan.config, weights=True), PythonObjects()
        )
        identity.check_same_run(folder.manifest()["starts"][-1], entry, folder.path)
    ids, rollout = {row.id for row in plan.train.rows}, config.rollout
    return {
        "train_rows": len(plan.train),
        "validation_rows": len(plan.validation),
        "duplicate_rows": len(plan.train) - len(ids),
        "overlapping_rows": len(ids & {row.id for row in plan.validation.rows}),
        "planned_steps": plan.steps,
        "completions_per_step": rollout.prompts_per_step * rollout.group_size,
        "longest_prompt": plan.memory_plan.prompt_tokens,
        "prompts_digest": identity.prompts_digest(plan.train),
        "rows_digest": digest_each(row.id for row in plan.train.rows),
        **_memory(plan.memory_plan, compiles),
        "first_answer": plan.train[0].row.answer,
        "first_prompt": plan.train[0].text,
    }


def _memory(memory_plan: MemoryPlan, compiles: bool) -> dict[str, Any]:
    sizes, placement = asdict(memory_plan.memory(*memory_plan.choose())), memory_plan.placement
    facts = {
        "devices": str(placement),
        "layout": placement.layout,
        "trainer_gpus": len(placement.trainer),
        "engine_gpus": sum(map(len, placement.replicas or [placement.trainer])),
        "dtype": memory_plan.architecture.dtype,
        "attention": str(next(iter(memory_plan.kernels()), "plain")),
        "microbatch_tokens": memory_plan.config.train.microbatch_tokens,
        "rematerialize": memory_plan.config.train.rematerialize,
        "host_bytes": sizes.pop("host"),
        "bytes_per_device": sizes,
    }
    if compiles:
        compiled = compile_update(memory_plan)
        facts["compiled"] = {
            "bytes_per_device": compiled.bytes_per_device,
            "collective_bytes": compiled.collective_bytes,
        }
    return facts
