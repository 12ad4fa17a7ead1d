"""What went wrong in a run, and where its time went, as pure functions of its logs.

Every limit is a share or a ratio, or is in nats, so none depends on the size of the model or of
the batch. docs/explain.md gives the reason for each. A metric that a run lacks yields no finding.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np

from grpojax.config.schema import Config

Record = Mapping[str, Any]
Series = dict[int, float]
"""A figure for each step that has it."""
_LEAST_STEPS, WINDOW = 3, 10
_TIED, _CUT = 0.95, 0.25
_ENTROPY_KEPT, _NO_CHOICE, _MOSTLY_TIED = 0.25, 0.02, 0.9
_GAP, _RATIO_TAIL, _EFFECTIVE = 0.1, 0.05, 0.5
_SPIKE, _BEFORE_A_SPIKE = 10, 20
_WAIT, _TAIL = 0.2, 3


class Finding(NamedTuple):
    """`detail` has the evidence and the setting to change. `step` is where it began."""

    finding: str
    step: int
    detail: str

    def __str__(self) -> str:
        return f"{self.finding}, from step {self.step}: {self.detail}"


@dataclass(frozen=True)
class Logs:
    """`steps` are the lines of `metrics.jsonl`. `samples` reads a step's kept completions."""

    config: Config
    steps: Sequence[Record]
    samples: Callable[[int], Sequence[Record]] = lambda _: ()

    @property
    def functions(self) -> list[str]:
        """The names of the reward functions."""
        names = dict.fromkeys(name for step in self.steps for name in step)
        return [x[8:-5] for x in names if x.startswith("rewards/") and x.endswith("/mean")]

    @property
    def warm_steps(self) -> Sequence[Record]:
        """Steps that compiled say nothing of the others' time, so they count only if all did."""
        return [step for step in self.steps if not step.get("compiles")] or self.steps[-1:]

    def series(self, name: str) -> Series:
        """Give a metric."""
        return {step["step"]: step[name] for step in self.steps if name in step}

    def ties(self, name: str) -> Series:
        """Give a share of tied groups, if it is within groups that rewards are compared."""
        is_grouped = self.config.algorithm.baseline in ("group_mean", "leave_one_out")
        return self.series(name) if is_grouped and self.config.rollout.group_size > 1 else {}

    def share(self, phase: str) -> Series:
        """Give a phase's share of the step's time."""
        name = f"time/{phase}"
        return {x["step"]: x[name] / x["step_time"] for x in self.warm_steps if name in x}

    def examples(self, rank: Callable[[Record], float], step: int | None = None) -> str:
        """Name the rows of a step whose completions rank highest above 0, by default the last's."""
        step = step or self.steps[-1]["step"]
        lines = sorted(filter(lambda x: rank(x) > 0, self.samples(step)), key=rank, reverse=True)
        best = {line["group"]: line for line in reversed(lines)}
        first = sorted(best.values(), key=lambda line: (-rank(line), line["group"]))[:3]
        named = (f"group {x['group']} ({x.get('origin') or 'row ' + x['row_id']})" for x in first)
        return f" In step {step}, see {', '.join(named)}." if first else ""


def lately(series: Series) -> float:
    """Average over the last window, or give NaN, which passes no limit."""
    return fmean(list(series.values())[-_window(series) :]) if series else np.nan


def began(
    series: Series, holds: Callable[[Any], Any], ever: bool = False, least: int = _LEAST_STEPS
) -> int | None:
    """Give the step since which `holds` is true of each window's mean, up to the end or `ever`.

    Take `x > 0.5`, windows of 3, and the values 0, 0, 1, 1, 0, 1. It holds from the window
    (0, 1, 1) on, and the first step of that where it holds is the third.
    """
    if len(series) < least:
        return None
    steps, values, window = list(series), np.array(list(series.values())), _window(series)
    holding = holds(np.lib.stride_tricks.sliding_window_view(values, window).mean(1))
    if not (holding.any() if ever else holding[-1]):
        return None
    first = holding.argmax() if ever else max(np.flatnonzero(~holding), default=-1) + 1
    return int(steps[first + holds(values[first:]).argmax()])


def _window(series: Series) -> int:
    """A third of a short run, so that its end can differ from its beginning."""
    return min(max(len(series) // 3, _LEAST_STEPS), WINDOW, len(series))


def own_length(line: Record) -> int:
    """Count the tokens of a sample that the policy chose."""
    return sum(line["sampled"]) if "sampled" in line else len(line.get("completion_ids", ()))


def _push(line: Record) -> float:
    return float(abs(line["advantage"]) * own_length(line))


def no_signal(logs: Logs) -> Iterator[Finding]:
    """Judge the total, then each function, since a penalty that varies hides one that does not."""
    if not logs.config.algorithm.uses_rewards:
        return
    passing, rows = lately(logs.series("pass@1")), logs.examples(lambda _: 1)
    advice = "Try the reward on samples/ with `grpojax score`. If it is fair, raise "
    advice += "rollout.group_size, or set algorithm.draw_by_difficulty=true, or use other rows."
    total = logs.ties("frac_reward_zero_std")
    if step := began(total, lambda x: x >= _TIED):
        said = f"{lately(total):.0%} of the groups have equal rewards, and {passing:.0%} of the "
        said += f"completions pass, so there is nothing to learn from.{rows} {advice}"
        yield Finding("no_signal", step, said)
        return
    for name in logs.functions:
        means = logs.series(f"rewards/{name}/mean")
        last = means[max(means)]
        unmoved: Series = {step: mean == last for step, mean in means.items()}
        step = began(logs.ties(f"rewards/{name}/frac_zero_std") or unmoved, lambda x: x >= _TIED)
        # Beside the task, a check of the format that has come to be met has done its work.
        is_task = name == (logs.config.validation.pass_reward or logs.functions[0])
        if step and (is_task or (step == min(means) and last < 1)):
            said = f"The reward {name} tells no completion from another, at a mean of "
            said += f"{lately(means):.3g}, so only the other rewards are learnt.{rows} {advice}"
            yield Finding("no_signal", step, said)
    if not logs.functions and (step := began(logs.series("grad_norm"), lambda x: x == 0)):
        said = "The gradient is 0, so there is nothing to learn from. Check the advantages."
        yield Finding("no_signal", step, said + rows)


def truncation(logs: Logs) -> Iterator[Finding]:
    """Early cuts that the policy has learnt to avoid are no fault."""
    cut = logs.series("completions/clipped_ratio")
    if step := began(cut, lambda x: x >= _CUT):
        rows = logs.examples(lambda line: line["finish_reason"] == "length")
        said = f"{lately(cut):.0%} of the completions are cut off, at a limit of "
        said += f"{logs.config.rollout.max_new_tokens} tokens.{rows} Unless they only repeat "
        said += "themselves, raise rollout.max_new_tokens."
        if not logs.config.algorithm.mask_truncated:
            said += " algorithm.mask_truncated=true keeps them from counting as wrong answers."
        yield Finding("truncation", step, said)


def entropy_collapse(logs: Logs) -> Iterator[Finding]:
    """Entropy falls in any run that learns. It has collapsed when sampling no longer explores."""
    entropy, tied = logs.series("entropy"), lately(logs.ties("frac_reward_zero_std"))
    if not entropy or logs.config.algorithm.is_supervised:
        return
    initial = max(list(entropy.values())[:_LEAST_STEPS])
    step = began(entropy, lambda x: x < _ENTROPY_KEPT * initial)
    if step and (lately(entropy) < _NO_CHOICE or tied >= _MOSTLY_TIED):
        said = f"The entropy fell from {initial:.3g} to {lately(entropy):.3g} nats a token, so a "
        said += f"prompt's completions are much alike.{logs.examples(lambda _: 1)} Fork from "
        said += f"before step {step} with a lower train.learning_rate, or with "
        said += f"algorithm.entropy_target={initial / 2:.2g}."
        yield Finding("entropy_collapse", step, said)


def logprob_gap(logs: Logs) -> Iterator[Finding]:
    """A gap does its harm even if it closes again, as it does once the policy has collapsed."""
    signs = {"sampling/logprob_gap": lambda x: x > _GAP}
    if logs.config.algorithm.importance_level != "sequence":  # A long product is always far from 1.
        signs["sampling/ratio_tail"] = lambda x: x > _RATIO_TAIL
        signs["sampling/effective_sample_size"] = lambda x: x < _EFFECTIVE
    found = {x: n for x, holds in signs.items() if (n := began(logs.series(x), holds, ever=True))}
    if not found:
        return
    step, rollout = min(found.values()), logs.config.rollout
    figures = " and ".join(f"{x} was {logs.series(x)[n]:.3g} at step {n}" for x, n in found.items())
    causes = {
        "Lower rollout.max_staleness or train.learning_rate.": rollout.max_staleness,
        "Set rollout.kv_cache=auto.": rollout.kv_cache != "auto",
        "Check rollout.vllm for what changes the model.": rollout.vllm,
        "A low rollout.temperature magnifies rounding.": rollout.temperature < 1,
        "algorithm.importance_mask=[0.5,5] or algorithm.name=dppo bounds the harm.": True,
    }
    advice = " ".join(text for text, applies in causes.items() if applies)
    said = f"The samples are not from the learner's policy: {figures}."
    yield Finding("logprob_gap", step, f"{said}{logs.examples(_push, step)} {advice}")


def gradient_spike(logs: Logs) -> Iterator[Finding]:
    """Compare each norm that is not 0 with the median of those before it."""
    norms = {step: norm for step, norm in logs.series("grad_norm").items() if norm}
    values, spikes = list(norms.values()), []
    for n, step in list(enumerate(norms))[_LEAST_STEPS:]:
        if values[n] > _SPIKE * (usual := median(values[max(n - _BEFORE_A_SPIKE, 0) : n])):
            spikes.append((step, usual))
    if not spikes:
        return
    (step, usual), largest = spikes[0], logs.series("advantages/max")
    said = f"The gradient's norm was {norms[step]:.3g}, where {usual:.3g} was usual."
    if len(spikes) > 1:
        said += f" There were {len(spikes)} spikes, the last at step {spikes[-1][0]}."
    advice = "Lower train.learning_rate."
    if not logs.config.algorithm.is_supervised:
        advice += " algorithm.importance_mask=[0.5,5] drops tokens that the engine got far wrong."
    if largest.get(step, 0) > _SPIKE * median([x for x in largest.values() if x] or [0]):
        said += f" An advantage of ±{largest[step]:.3g} stands out."
        advice = "Bound the reward, or set algorithm.scale=group."
    if logs.config.train.max_grad_norm is None:
        advice += " Set train.max_grad_norm=1."
    yield Finding("gradient_spike", step, f"{said}{logs.examples(_push, step)} {advice}")


def long_tail(logs: Logs) -> Iterator[Finding]:
    """Without slices a round lasts as long as its longest completion."""
    longest, mean = logs.series("completions/max_length"), logs.series("completions/mean_length")
    if not longest and (lines := logs.samples(last := max(mean, default=0))):  # An older run.
        longest = {last: max(map(own_length, lines))}
    ratios = {step: longest[step] / mean[step] for step in longest if mean.get(step)}
    step, share = began(ratios, lambda x: x >= _TAIL, least=1), lately(logs.share("rollout"))
    if step and share >= _WAIT and not logs.config.rollout.is_sliced:
        said = f"Sampling takes {share:.0%} of a step, and waits for completions of "
        said += f"{lately(longest):.0f} tokens, where the mean is {lately(mean):.0f}."
        said += f"{logs.examples(own_length)} With rollout.slice_tokens=auto and "
        said += "rollout.max_staleness=3 the long ones go on beside later steps."
        yield Finding("long_tail", step, said)


def slow_rewards(logs: Logs) -> Iterator[Finding]:
    """`time/reward` is only the part of the scoring that nothing else hides."""
    share = logs.share("reward")
    if step := began(share, lambda x: x >= _WAIT, least=1):
        timed = {name: logs.series(f"time/rewards/{name}") for name in logs.functions}
        seconds = (f"{x} ({lately(own):.3g} s)" if own else x for x, own in timed.items())
        said = f"The devices wait {lately(share):.0%} of a step for the rewards: "
        said += f"{', '.join(seconds)}. Give a slow function `workers`, so that it scores groups "
        said += "side by side while others are sampled, or make it async if it waits for a server."
        yield Finding("slow_rewards", step, said)


def slow_tools(logs: Logs) -> Iterator[Finding]:
    """`time/tools` is how long the engine had no orders, because episodes were with their tools."""
    share = logs.share("tools")
    if step := began(share, lambda x: x >= _WAIT, least=1):
        messages = (m for line in logs.samples(max(share)) for m in line.get("messages", ()))
        calls = Counter(m["name"] for m in messages if m["role"] == "tool" and m.get("name"))
        said = f"The engine waits {lately(share):.0%} of a step for the environment or the agent."
        if calls:
            said += f" The most called: {', '.join(name for name, _ in calls.most_common(3))}."
        said += logs.examples(lambda line: len(line.get("messages", ())))
        if logs.config.rollout.lockstep is True:
            said += " With rollout.lockstep=false no episode waits for another's tools."
        said += " Raise environment.max_parallel_calls and environment.max_episodes, or lower "
        yield Finding("slow_tools", step, f"{said}environment.timeout_seconds.")


def idle_devices(logs: Logs) -> Iterator[Finding]:
    """An engine with devices of its own and the learner should each have work all the time."""
    rollout, share = logs.config.rollout, logs.share("rollout")
    if rollout.layout != "separate" or not share:
        return
    waits = f"The learner waits {lately(share):.0%} of a step for the engine"
    if not rollout.max_staleness:
        said = f"{waits}, which is idle for the rest. rollout.max_staleness=1 overlaps them."
        yield Finding("idle_devices", min(share), said)
    elif step := began(share, lambda x: x >= 2 * _WAIT, least=1):
        yield Finding("idle_devices", step, f"{waits}. Raise rollout.devices.")
    elif step := began(share, lambda x: x < _WAIT / 10, least=1):
        said = "Each batch is ready before the learner is, so the engine waits for the learner."
        yield Finding("idle_devices", step, f"{said} Try fewer rollout.devices.")


FAULTS = no_signal, truncation, entropy_collapse, logprob_gap, gradient_spike
WAITS = long_tail, slow_rewards, slow_tools, idle_devices
