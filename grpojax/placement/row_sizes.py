"""The sizes of packed row that are worth trying. The memory plan takes the first that fits."""

import math
from collections.abc import Iterator

from grpojax.config.schema import Config
from grpojax.learner.forward import Rematerialize
from grpojax.learner.packing import alignment_of, round_up
from grpojax.models.spec import Spec
from grpojax.placement.layouts import Placement

_GPU_ROW_TOKENS = range(16_384, 0, -256)
_CPU_ROW_TOKENS = 1536


def row_options(
    config: Config, spec: Spec, placement: Placement, prompt_tokens: int
) -> Iterator[tuple[int, Rematerialize]]:
    """Yield (row size, rematerialize) from the fastest to the smallest."""
    algorithm = config.algorithm
    read = 1 if algorithm.objective == "reward_model" else 0  # The slot for the last token.
    lengths = prompt_tokens, config.rollout.max_new_tokens + read
    prompt, limit = (round_up(tokens, alignment_of(spec)) for tokens in lengths)
    chosen, wanted = config.train.rematerialize, _sizes(config, placement, prompt, limit)
    together = 2 if algorithm.has_pairs else 1  # A pair's loss needs both its sides in one row.
    sizes = [round_up(max(size, prompt + together * limit), 64) for size in wanted]
    # Each micro-batch casts all weights, and a mesh gathers them. In short rows that costs a
    # GPU more than rematerializing long ones.
    mesh = placement.mesh
    least = min(2048 if mesh.sizes["fsdp"] == 1 else 4096 * mesh.context, sizes[0])
    if spec.experts:  # All experts are gathered, for the work of a few.
        least = sizes[0]
    has_choice = chosen == "auto" and placement.trainer
    ways: list[Rematerialize] = [False, True]
    if chosen != "auto":
        ways = [True if chosen == "partly" else chosen]
    for rematerialize in ways:
        for size in dict.fromkeys(sizes):
            if rematerialize or size >= least or not has_choice:
                yield size, rematerialize


def _sizes(config: Config, placement: Placement, prompt_tokens: int, limit: int) -> list[int]:
    train, rollout = config.train, config.rollout
    if train.microbatch_tokens != "auto":
        return [train.microbatch_tokens]
    size = rollout.group_size
    group = prompt_tokens + size * limit
    # A device's share of an update. A group that is split repeats its prompt.
    groups = math.ceil(rollout.prompts_per_step / train.minibatches)
    completions = math.ceil(groups * size / placement.rows)
    straddles = completions % size > 0 and size % completions > 0
    share = completions * limit + (math.ceil(completions / size) + straddles) * prompt_tokens
    on_gpus = [tokens * placement.mesh.context for tokens in _GPU_ROW_TOKENS]
    if placement.trainer and 2 * prompt_tokens > limit:
        return [min(tokens, share) for tokens in on_gpus]
    if placement.trainer:  # Completions that reach the limit then fill their rows.
        counts = (round(tokens / limit) or 1 for tokens in on_gpus)
        return [min(prompt_tokens + count * limit, share) for count in counts]
    whole_groups = _CPU_ROW_TOKENS // group * group
    on_cpus = whole_groups or max(_CPU_ROW_TOKENS, min(group, 3 * prompt_tokens))
    sizes = [min(share, on_cpus)]
    while sizes[-1] > prompt_tokens + limit:
        sizes.append(sizes[-1] // 2)
    return sizes
