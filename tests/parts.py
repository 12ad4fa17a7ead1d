"""A learner and its inputs, without a run around them."""

import numpy as np

from grpojax.config.loading import load
from grpojax.learner.learner import Learner
from grpojax.learner.logprobs import Scorer
from grpojax.learner.packing import Sample, Shapes
from grpojax.models import loading
from grpojax.models.sharding import make_mesh
from grpojax.models.unloading import named
from grpojax.samples import Completion, Group, Prompt, Row
from grpojax.training.hardware import architecture_of
from grpojax.training.plan import Source, read_model

MAX_NEW = 12


def open_model(folder, on_cpus=False, **overrides):
    """Give the config, the architecture and the weight files of a model."""
    base = {
        "model": {"name": str(folder), "dtype": "float32"},
        "data": {"train": "unused"},
        "algorithm": {"importance_cap": None},
        "rollout": {"prompts_per_step": 3, "group_size": 4, "max_new_tokens": MAX_NEW},
    }
    config, _, spec = read_model(
        load(base, {k.replace("__", "."): v for k, v in overrides.items()})
    )
    architecture = architecture_of(config, spec, on_cpus)
    return config, architecture, Source.find(config, weights=True).weights(architecture)


def make_learner(
    folder, mesh=(1, 1), tokens=256, kernel=None, rematerialize=False, block=64, **overrides
):
    config, architecture, weights = open_model(folder, **overrides)
    devices, algorithm = make_mesh(*mesh), config.algorithm
    flags = rematerialize, algorithm.objective == "rltt", algorithm.entropy_coef > 0
    scorer = Scorer(architecture, devices, config.rollout.temperature, kernel, *flags, block)
    shapes = Shapes(mesh[0], (tokens,), kernel)
    return Learner(config, scorer, shapes, loading.load(architecture, weights, devices))


def make_groups(seed=0, prompt_lengths=(5, 41, 17), rewards=None):
    """Three groups of four, with completions from one token to the limit."""
    draws, groups = np.random.default_rng(seed), []
    for number, size in enumerate(prompt_lengths):
        completions = tuple(
            Completion(
                ids=tuple(draws.integers(0, 64, length).tolist()),
                logprobs=tuple(draws.uniform(-5.5, -3, length).tolist()),
                sampled=(True,) * length,
                finish_reason="length" if length == MAX_NEW else "stop",
                policy_version=0,
                engine_epoch=1,
                reward=rewards[number][index] if rewards else float(draws.normal()),
            )
            for index, length in enumerate([1, MAX_NEW, *draws.integers(2, MAX_NEW, 2).tolist()])
        )
        ids = tuple(draws.integers(0, 64, size).tolist())
        groups.append(Group(number, Prompt(Row("", "", "", None, {}), "", ids), completions))
    return groups


def score(learner, pairs):
    """Give the learner's log-probabilities of each (prompt, completion), joined."""
    prompts = list(dict.fromkeys(tuple(prompt) for prompt, _ in pairs))
    samples = [
        Sample(n, prompts.index(tuple(p)), tuple(p), tuple(c)) for n, (p, c) in enumerate(pairs)
    ]
    found = learner.logprobs(learner.policy, samples, (len(pairs), max(len(c) for _, c in pairs)))[
        0
    ]
    return np.concatenate([row[: len(ids)] for row, (_, ids) in zip(found, pairs, strict=True)])


def pairs_of(groups):
    return [
        (group.prompt.ids, completion.ids) for group in groups for completion in group.completions
    ]


def by_name(params):
    return {name: np.array(part) for item in params.items() for name, part in named(*item)}


def samples_of(lengths):
    """Make samples from each group's prompt length and completion lengths."""
    members = [(group, prompt, own) for group, (prompt, owns) in enumerate(lengths) for own in owns]
    return [
        Sample(
            n,
            group,
            tuple(range(1000 * group, 1000 * group + prompt)),
            tuple(range(-1000 * n - own, -1000 * n)),
        )
        for n, (group, prompt, own) in enumerate(members)
    ]
