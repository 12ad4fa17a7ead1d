"""Operations that the GPU path computes, over those that are needed. It needs no GPU.

Each workload is one step of `dapo_8gpu` on eight H100s: Qwen3-8B, 128 prompts with 16 completions
each, in four updates. Lengths are drawn from a seed, the memory plan chooses the rows, and the real
packing code lays them out. The count is read from the packed arrays:

- The layers compute every place of every row: padding, empty rows and repeated prompts too.
- The head computes whole chunks, as many on each device as the fullest row needs.
- Attention computes every block of a tile that holds a visible pair. Blocks are those of cuDNN's
  Hopper kernels: 128 queries by 128 keys in the forward pass, and 64 by 64 in the backward pass.

What is computed again to save memory is left out on both sides.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.models import MODELS
from grpojax.config.loading import load
from grpojax.learner.packing import Microbatch, Shapes, alignment_of, pack, round_up
from grpojax.learner.sample import TrainingSample
from grpojax.learner.work import Work, needed_work
from grpojax.models.families import read_spec
from grpojax.models.ops.kernels import Kernels
from grpojax.models.ops.numerics import Numerics
from grpojax.models.ops.tiles import Kernel
from grpojax.models.spec import Spec
from grpojax.placement.frozen import FrozenSpec
from grpojax.placement.gpus import imagined_hosts
from grpojax.placement.hardware import Hardware, fit
from grpojax.placement.memory import MemoryPlan
from grpojax.planning.plan import needs_engine
from grpojax.planning.stages import TEACHER
from grpojax.runtime.hosts import Hosts

FORWARD_BLOCK, BACKWARD_BLOCK = (128, 128), (64, 64)


@dataclass(frozen=True)
class Workload:
    """Prompts of evenly spread lengths, and log-normal completions that are cut at `limit`.

    Half of the log-length's variance is between prompts, and half within a group.
    """

    prompts: tuple[int, int]
    median: int
    sigma: float
    limit: int

    def samples(self, groups: int, size: int, seed: int = 0) -> list[TrainingSample]:
        """Draw a batch. Token ids play no part in the count."""
        draws = np.random.default_rng(seed)
        prompts = draws.integers(*self.prompts, groups)
        noise = (draws.normal(size=(groups, 1)) + draws.normal(size=(groups, size))) / 2**0.5
        lengths = np.clip(self.median * np.exp(self.sigma * noise), 1, self.limit).astype(int)
        return [
            TrainingSample.of(group, np.zeros(prompts[group], np.int32), np.zeros(length, np.int32))
            for (group, _), length in np.ndenumerate(lengths)
        ]


WORKLOADS = {
    "short_answers": Workload((60, 180), 300, 0.5, 4096),
    "near_limit": Workload((60, 180), 3800, 0.15, 4096),
    "long_tail": Workload((60, 180), 3000, 0.9, 16384),
    "long_prompts": Workload((2000, 6000), 300, 0.5, 4096),
}


def block_pairs(mask: str, queries: int, keys: int, block: tuple[int, int]) -> int:
    """Count the pairs in the whole blocks that a tile touches."""
    ends = np.minimum(np.arange(block[0], queries + block[0], block[0]), queries)
    seen = np.full(len(ends), keys) if mask == "full" else np.minimum(ends, keys)
    return int((block[0] * block[1] * -(-seen // block[1])).sum())


def layers_of(spec: Spec, kernel: Kernel) -> list[int]:
    """Count the layers under each of the kernel's windows. One that it does not list is none."""
    windows = [window if window in kernel.windows else 0 for window in spec.windows]
    return [windows.count(window) for window in kernel.windows]


def computed_work(spec: Spec, batch: Microbatch, kernel: Kernel) -> Work:
    """Count a micro-batch. The backward pass has twice the products, so its blocks weigh twice."""
    rows, tokens = batch.tokens.shape
    kinds = kernel.kinds(tokens)
    pairs = sum(
        layers * block_pairs(kinds[kind].mask, queries, keys, block)
        for lines, layers in zip(batch.tiles.swapaxes(0, 1), layers_of(spec, kernel), strict=True)
        for kind, _, _, queries, _, keys in lines[lines[..., 0] >= 0]
        for block in (FORWARD_BLOCK, BACKWARD_BLOCK, BACKWARD_BLOCK)
    )
    scored = round_up(int(batch.used.sum(axis=1).max()), Numerics().head_chunk(tokens))
    return Work.of(spec, rows * tokens, rows * scored, pairs / 3)


@dataclass(frozen=True)
class Step:
    """One step of a recipe on imagined GPUs, with a workload's lengths."""

    plan: MemoryPlan
    samples: list[TrainingSample]

    @staticmethod
    def of(recipe: str, devices: str, workload: Workload, seed: int = 0) -> "Step":
        """Plan for the workload's longest prompt, and its limit."""
        config = load(recipe, {"rollout.max_new_tokens": workload.limit})
        spec, rollout = read_spec(MODELS[config.model.name], config.model.loops), config.rollout
        samples = workload.samples(rollout.prompts_per_step, rollout.group_size, seed)
        frozen = []
        if teacher := config.algorithm.teacher:
            frozen.append(FrozenSpec(TEACHER, read_spec(MODELS[teacher]), False, is_reward=False))
        hosts, gpus = imagined_hosts(devices)
        hardware = Hardware(gpus, True, hosts=Hosts(0, hosts))
        longest_prompt = max(len(sample.prefix) for sample in samples)
        return Step(
            fit(config, spec, longest_prompt, hardware, {}, True, frozen, needs_engine(config)),
            samples,
        )

    @property
    def shapes(self) -> Shapes:
        """Those of a run in which every kernel passes its check."""
        shapes = self.plan.shapes(Kernels.fastest(self.plan.kernels()))
        return replace(shapes, routes=None, alignment=alignment_of(self.plan.architecture.spec))

    def microbatches(self) -> Iterator[Microbatch]:
        """Yield the first replica's."""
        config, shapes = self.plan.config, self.shapes
        for part in np.array_split(
            range(config.rollout.prompts_per_step), config.train.minibatches
        ):
            chosen = [sample for sample in self.samples if sample.prefix_id in part]
            yield from (
                batch for _, batch in pack(chosen, shapes, 0, self.plan.placement.mesh.replica)
            )


def measure(workload: Workload, seed: int = 0) -> dict[str, float]:
    """Give the ratios for attention and for all, and how the step was laid out."""
    step = Step.of("dapo_8gpu", "8xH100", workload, seed)
    spec, shapes = step.plan.architecture.spec, step.shapes
    assert shapes.kernel
    each = [computed_work(spec, batch, shapes.kernel) for batch in step.microbatches()]
    computed, needed = Work(*map(sum, zip(*each, strict=True))), needed_work(spec, step.samples)
    return {
        "attention": computed.attention / needed.attention,
        "total": sum(computed) / sum(needed),
        "attention_share": needed.attention / sum(needed),
        "row_tokens": shapes.sizes[-1],
        "microbatches": len(each),
    }


def main() -> None:
    """Print each workload's ratios."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--seed", type=int, default=0, help="for the lengths")
    args = parser.parse_args()
    found = {name: measure(workload, args.seed) for name, workload in WORKLOADS.items()}
    if args.json:
        ratios = ("attention", "total")
        print(json.dumps({name: {key: found[name][key] for key in ratios} for name in found}))
        return
    print("| Workload | Attention | Total | Attention's share | Row tokens | Micro-batches |")
    print("|" + " --- |" * 6)
    for name, figures in found.items():
        print("| `{}` | {:.2f} × | {:.2f} × | {:.1%} | {:,} | {} |".format(name, *figures.values()))


if __name__ == "__main__":
    main()
