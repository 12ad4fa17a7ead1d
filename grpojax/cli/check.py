"""The check command: everything that train would refuse, and the plan that it would follow."""

import json
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import jax

from grpojax.algorithms.own_loss import check_elementwise
from grpojax.config.callbacks import Callbacks
from grpojax.config.loading import load, parse_overrides
from grpojax.config.schema import Config, algorithm_in_words
from grpojax.environments.catalog import Catalog
from grpojax.errors import Unavailable
from grpojax.models.ops.kernels import Kernels
from grpojax.placement import sampling
from grpojax.placement.compiling import Compiled, compile_run
from grpojax.placement.gpus import GIB, Gpu, imagined_hosts
from grpojax.placement.hardware import Hardware
from grpojax.placement.memory import MemoryPlan
from grpojax.placement.verdict import Verdict, verdict_on
from grpojax.planning import frozen_files
from grpojax.planning.episodes import longest_prompt
from grpojax.planning.lineage import EpochsFrom
from grpojax.planning.model_files import ModelFiles, read_model
from grpojax.planning.plan import Plan, fit_unread, make_plan, planned_steps, read_scored_rows
from grpojax.planning.python_objects import PythonObjects
from grpojax.records import console
from grpojax.records.folder import RunFolder
from grpojax.rewards.assignment import check_rewards
from grpojax.runtime.hosts import Hosts
from grpojax.runtime.text import printable
from grpojax.runtime.views import joined
from grpojax.training import identity
from grpojax.training.differences import check_same_run
from grpojax.training.metric_check import check_metrics
from grpojax.training.resuming import check_resume_from


def check_command(args: Namespace) -> int:
    """Check a config, and print its plan."""
    config = load(args.config, parse_overrides(args.overrides))
    hosts, gpus = imagined_hosts(args.devices) if args.devices else (1, [])
    with console.logging_to(console.terminal(quiet=True)):
        facts = _facts(config, gpus, Hosts(0, hosts), args.compile)
    if args.json:
        print(json.dumps(facts))
        return 0
    for name, value in facts.items():
        print(printable(f"{name.replace('_', ' ') + ':':<23}{_in_words(name, value)}"))
    return 0


def _in_words(name: str, value: Any) -> str:
    if name in ("bytes_per_device", "of_those_weights"):
        return _sizes(value)
    if name == "compiled":
        totals = {key: size for key, size in value.items() if key != "programs"}
        return f"{_sizes(totals)}\n  beyond weights and optimizer: {_sizes(value['programs'])}"
    if name == "mesh":
        return ", ".join(f"{axis} {size}" for axis, size in value.items())
    if name == "not_checked":
        return "".join(f"\n  {what}" for what in value) or "nothing"
    if name == "sources":
        shares = (f"{n} {x['share']:.0%} ({x['rows']} rows)" for n, x in value.items())
        return ", ".join(shares) or "one"
    if name == "cache_sequences":
        return f"{value} of the full length in each engine" if value else "unknown"
    if name == "host_bytes":
        return f"{value / GIB:.2f} GiB"
    if name == "verdict":
        return "".join(f"\n  {sentence}" for sentence in Verdict(**value).sentences())
    return f"\n{value}" if name == "first_prompt" else str(value)


def _sizes(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{part.replace('_', ' ')} {n / GIB:.2f} GiB" for part, n in sizes.items())


def _facts(config: Config, gpus: list[Gpu], hosts: Hosts, compiles: bool) -> dict[str, Any]:
    unchecked = []
    if gpus:
        unchecked.append("that host's driver, vLLM and free memory, which `grpojax doctor` tries")
        read, source, spec = read_model(config)
        if not (source.model / "tokenizer.json").exists():
            hardware = Hardware(gpus, True, hosts=hosts)
            others = frozen_files.find_frozen(config, trains=True, weights=False)
            frozen = [frozen_files.read_frozen(config, *item) for item in others.items()]
            memory_plan = fit_unread(read, spec, hardware, frozen)
            return _without_a_tokenizer(memory_plan, unchecked, compiles)
    plan = make_plan(config, hosts=hosts, imagined=gpus)
    folder, source = RunFolder(config.run.dir), ModelFiles.find(config, weights=False)
    if gpus or not source.has_weights:
        unchecked.append("the model's weights, which `train` checks before it loads them")
    check_metrics(plan)
    _check_loss(plan.memory_plan)
    if folder.has_trained() and not gpus:
        entry = identity.describe_start(plan, frozen_files.find_all(plan.config), PythonObjects())
        check_same_run(folder.manifest()["starts"][-1], entry, folder.path)
        check_resume_from(folder, config.run.resume_from)
    rollout, compiled = plan.config.rollout, None
    if compiles:
        longest = longest_prompt(plan.config, plan.validation) if len(plan.validation) else 0
        compiled = _compile(plan.memory_plan, len(plan.validation), longest)
    return {
        "algorithm": algorithm_in_words(plan.config),
        "train_rows": len(plan.train),
        "validation_rows": len(plan.validation),
        "dropped_rows": plan.data.dropped,
        "sources": _shares(plan),
        "duplicate_rows": plan.train.duplicates(),
        "overlapping_rows": plan.data.overlapping,
        "planned_steps": plan.steps,
        "completions_per_step": rollout.prompts_per_step * rollout.group_size,
        "longest_prompt": plan.memory_plan.prompt_tokens,
        "prompts_digest": plan.train.digests.prompts,
        "rows_digest": plan.train.digests.ids,
        **_memory(plan.memory_plan, compiled),
        "not_checked": unchecked,
        "first_answer": plan.train[0].row.answer if plan.train else None,
        "first_prompt": plan.train[0].text if plan.train else None,
        "verdict": asdict(verdict_on(plan.memory_plan, compiled)),
    }


def _without_a_tokenizer(
    memory_plan: MemoryPlan, unchecked: list[str], compiles: bool
) -> dict[str, Any]:
    """`config.json` alone gives the memory plan. The rows and the rewards need not even that."""
    config, facts = memory_plan.config, {}
    Callbacks(config.callbacks, {})
    _check_loss(memory_plan)
    try:
        rows, rewards = read_scored_rows(config, PythonObjects(), Catalog(config.environment))
    except Unavailable as absence:
        unchecked.append(f"the rows, and the rewards against them: {absence}")
    else:
        if memory_plan.placement.has_engine and rows.train:
            check_rewards(config, rewards, joined(rows.train, rows.validation))
        facts = {
            "train_rows": len(rows.train),
            "validation_rows": len(rows.validation),
            "dropped_rows": rows.dropped,
            "planned_steps": planned_steps(config, len(rows.train), EpochsFrom()),
        }
    unchecked.append(
        "the weights, the chat template, the metrics' names and the prompts' lengths, as the model "
        "has no tokenizer.json here; the plan is for prompts of data.max_prompt_tokens"
    )
    compiled = None
    if compiles:
        compiled = _compile(memory_plan, facts.get("validation_rows", 0), memory_plan.prompt_tokens)
    return {
        "algorithm": algorithm_in_words(config),
        **facts,
        **_memory(memory_plan, compiled),
        "not_checked": unchecked,
        "verdict": asdict(verdict_on(memory_plan, compiled)),
    }


def _compile(memory_plan: MemoryPlan, validation_rows: int, longest_of_those: int) -> Compiled:
    if not validation_rows:
        return compile_run(memory_plan)
    validation = sampling.for_validation(memory_plan, validation_rows, longest_of_those)
    return compile_run(memory_plan, validation)


def _check_loss(memory_plan: MemoryPlan) -> None:
    jax.config.update("jax_platforms", "cpu")  # A check takes no GPU.
    check_elementwise(memory_plan.own_loss)


def _shares(plan: Plan) -> dict[str, dict[str, float]]:
    weights, members = plan.data.weights, plan.data.members
    total = sum(weights.values())
    return {n: {"rows": len(members[n]), "share": round(x / total, 4)} for n, x in weights.items()}


def _memory(memory_plan: MemoryPlan, compiled: Compiled | None) -> dict[str, Any]:
    sizes, placement = asdict(memory_plan.memory(*memory_plan.choose())), memory_plan.placement
    engines = [placement.trainer] if placement.layout == "inline" else placement.replicas
    facts = {
        "devices": str(placement),
        "layout": placement.layout,
        "hosts": placement.hosts,
        "trainer_gpus": len(placement.trainer),
        "mesh": asdict(placement.mesh),
        "whole_base": memory_plan.architecture.whole_base,
        "engine_gpus": sum(map(len, engines)),
        "tensor_parallel": memory_plan.config.rollout.width,
        "cache_sequences": memory_plan.engine.cached_sequences(),
        "dtype": memory_plan.architecture.dtype,
        "attention": str(Kernels.fastest(memory_plan.kernels()).attention or "plain"),
        "microbatch_tokens": memory_plan.config.train.microbatch_tokens,
        "rematerialize": memory_plan.config.train.rematerialize,
        "host_bytes": sizes.pop("host"),
        "bytes_per_device": sizes,
    }
    if memory_plan.frozen:
        facts["of_those_weights"] = {key: x.weight_bytes for key, x in memory_plan.frozen.items()}
    if compiled:
        facts["compiled"] = {
            "bytes_per_device": compiled.bytes_per_device,
            "collective_bytes": compiled.collective_bytes,
            "programs": compiled.programs,
        }
    return facts
