"""Each GPU recipe's micro-batch on H100s: the compiler's counts, and a model of its time.

It needs the `compile` extra, and no GPU. The gradient of the longest row is compiled as the memory
plan would run it on the workload, and the real packer lays out one step. A shorter row is taken to
cost its share of the longest. Attention is counted in whole blocks, with a backward pass of two and
a half times the forward one. `mfu` is the gradient's, over that step.
"""

import argparse
import json
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.timeline import ATTENTION, Timeline, Turns
from benchmarks.work import WORKLOADS, Step, Workload, computed_work, layers_of
from grpojax.config.loading import load
from grpojax.learner.packing import Microbatch
from grpojax.learner.work import needed_work
from grpojax.placement.compiling import compile_gradient

LONG = {"dapo_8gpu": "8xH100", "qwen3_5_8gpu": "8xH100", "qwen3_moe_16gpu": "2x8xH100"}
RECIPES = LONG | {
    "code_8gpu": "8xH100",
    "geometry3k_8gpu": "8xH100",
    "qwen3_moe_lora_8gpu": "8xH100",
    "gpt_oss_lora_8gpu": "8xH100",
    "qwen3_calculator_8gpu": "8xH100",
    "qwen3_5_agent_8gpu": "8xH100",
    "qwen3_distill_8gpu": "8xH100",
    "qwen3_8b_ppo_nf4": "1xH100",
    "gsm8k_qwen_gpu": "1xH100",
    "gsm8k_lora_1gpu": "1xH100",
    "gsm8k_overlap_2gpu": "2xH100",
    "ouro_rltt": "2xH100",
    "ouro_recovery": "2xH100",
}


def workload_of(recipe: str) -> Workload:
    """Give `long_tail`. For a recipe that is not `LONG`, it is shrunk to the recipe's own limit."""
    workload = WORKLOADS["long_tail"]
    limit = workload.limit if recipe in LONG else load(recipe).rollout.max_new_tokens
    return replace(workload, median=workload.median * limit // workload.limit, limit=limit)


def model(step: Step) -> tuple[dict[str, Any], Timeline]:
    """Give the figures of a step's longest row, and its timeline. float32 gets no `mfu`."""
    plan, batches, row = step.plan, list(step.microbatches()), step.shapes.sizes[-1]
    spec, devices = plan.architecture.spec, plan.placement.mesh.size // plan.placement.mesh.replica
    full_rows = sum(batch.tokens.shape[1] for batch in batches) / row
    found = Timeline(compile_gradient(plan), _turns(step, batches, full_rows), devices)
    figures: dict[str, Any] = {
        "row_tokens": row,
        "kernels": round(found.kernels),
        "loop_tests": round(found.loop_tests.count),
        "bytes": round(found.bytes),
        "exposed_collectives": float(found.exposed.seconds / (found.collectives.seconds or 1)),
        "mfu": None,
    }
    if (kernel := step.shapes.kernel) and plan.peak_operations:
        forward = sum(computed_work(spec, batch, kernel).attention for batch in batches)
        seconds = full_rows * found.seconds + 3.5 * forward / devices / ATTENTION
        needed = needed_work(spec, step.samples).with_gradient(plan.architecture.base_is_frozen)
        figures["mfu"] = needed / seconds / plan.peak_operations
    return figures, found


def _turns(step: Step, batches: list[Microbatch], full_rows: float) -> Turns:
    row, kernel = step.shapes.sizes[-1], step.shapes.kernel
    scored = np.array([batch.used.sum(axis=1).max() for batch in batches])
    chunks = np.ceil(scored / step.plan.architecture.numerics.head_chunk(row)).sum() / full_rows
    if not kernel:
        return Turns(chunks, seen=np.mean([batch.who.position.mean() for batch in batches]) / row)
    calls: Counter[int] = Counter()
    layers = layers_of(step.plan.architecture.spec, kernel)
    for batch in batches:  # A table has a line for each tile, with the count of its call's tiles.
        for lines, count in zip(batch.tiles.swapaxes(0, 1), layers, strict=True):
            for kind, tiles in lines[lines[..., 0] >= 0][:, :2].tolist():
                calls[kind] += count / sum(layers) / tiles / len(batch.tiles) / len(batches)
    return Turns(chunks, [calls[kind] for kind in range(len(kernel.kinds(row)))])


def _print(recipe: str, figures: dict[str, Any], found: Timeline) -> None:
    mfu = f"{figures['mfu']:.1%}" if figures["mfu"] else "not modelled"
    print(
        "\n{}, rows of {row_tokens:,}: {kernels:,} kernels and {loop_tests:,} tests of a "
        "loop (counted); {exposed_collectives:.0%} of the collectives exposed, and utilization "
        "{} (modelled)".format(recipe, mfu, **figures)
    )
    waits = {"tests of loops": found.loop_tests, "exposed collectives": found.exposed}
    for kind, total in {**found.totals, **waits}.items():
        amounts = total.seconds * 1e3, total.operations / 1e12, total.bytes / 1e9
        print("  {:22}{:6.0f} ms{:6.0f} TFLOP{:6.0f} GB".format(kind, *amounts), flush=True)


def main() -> None:
    """Print each recipe's figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=list(RECIPES), default=list(RECIPES))
    parser.add_argument("--json", action="store_true", help="print JSON")
    args, results = parser.parse_args(), {}
    for recipe in args.recipes:
        results[recipe], found = model(Step.of(recipe, RECIPES[recipe], workload_of(recipe)))
        if not args.json:
            _print(recipe, results[recipe], found)
    if args.json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
