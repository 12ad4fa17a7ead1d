"""A learner and its inputs, without a run around them."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from grpojax.algorithms import ALGORITHMS
from grpojax.algorithms.settings import learner_settings, loss_of, minibatches_of
from grpojax.config.loading import load
from grpojax.learner.forward import ForwardPass
from grpojax.learner.learner import Learner
from grpojax.learner.packing import Shapes
from grpojax.learner.sample import TrainingSample
from grpojax.learner.scoring import FrozenModel
from grpojax.models import loading
from grpojax.models.ops.kernels import Kernels
from grpojax.models.unloading import named
from grpojax.placement.hardware import architecture_of
from grpojax.planning.frozen_files import find_frozen, read_frozen
from grpojax.planning.model_files import ModelFiles, read_model
from grpojax.training import loop
from grpojax.types import Branch, Episode, Group, Prompt, Row, Score
from tests.tiny import mesh_of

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
    return config, architecture, ModelFiles.find(config, weights=True).weights(architecture)


def make_algorithm(
    folder,
    mesh=(1, 1),
    tokens=256,
    kernel=None,
    rematerialize=False,
    block=64,
    routes=None,
    set_width=0,
    context=1,
    **overrides,
):
    config, architecture, weights = open_model(folder, **overrides)
    devices, algorithm = mesh_of(*mesh), config.algorithm
    flags = rematerialize, algorithm.objective == "rltt", algorithm.rewards_entropy
    forward = ForwardPass(
        architecture,
        devices,
        config.rollout.temperature,
        Kernels(kernel),
        *flags,
        block,
        algorithm.router_aux_coef,
        context=context,
    )
    shapes = Shapes(mesh[0] // context, (tokens,), kernel, routes=routes)
    params = loading.load(architecture, weights, devices)
    teacher = None
    for key, files in find_frozen(config, trains=True, weights=True).items():
        frozen = read_frozen(config, key, files).architecture(architecture.numerics)
        held = loading.load(frozen, files.weights(frozen), devices)
        teacher = FrozenModel(replace(forward, architecture=frozen), shapes, held, lambda: None)
    shapes = replace(shapes, set_width=set_width)
    learner = Learner(forward, shapes, learner_settings(config), params, teacher=teacher)
    made = ALGORITHMS[algorithm.kind](config, learner.forward)
    made.learner, made.loss = learner, loss_of(config)  # For `train_on`, and tests to look at.
    return made


def make_learner(folder, **settings):
    return make_algorithm(folder, **settings).learner


def train_on(algorithm, groups, rate, max_gap=math.inf):
    """Take one step through the loop's own updates, and give its metrics."""
    trainer = SimpleNamespace(
        algorithm=algorithm,
        learner=algorithm.learner,
        loss=algorithm.loss,
        minibatches=minibatches_of(algorithm.config),
        max_logprob_gap=max_gap,
        rollout=True,
        source=SimpleNamespace(catch_up=lambda: None),
    )
    credit = algorithm.credit(groups)
    totals = loop.update(
        trainer, SimpleNamespace(groups=groups), credit, 1, rate, SimpleNamespace()
    )
    return algorithm.observe(credit, totals.metrics(rate))


def state_of(algorithm, part):
    """Give `params`, or Adam's `mu` or `nu`, under their public names."""
    learner = algorithm.learner
    arrays = learner.arrays.get(part) or learner.arrays["adam"][part]
    return dict(named(learner.architecture, arrays))


def make_groups(seed=0, prompt_lengths=(5, 41, 17), rewards=None):
    """Three groups of four, with completions from one token to the limit."""
    draws, groups = np.random.default_rng(seed), []
    for number, size in enumerate(prompt_lengths):
        drawn = [
            (
                draws.integers(0, 64, length),
                draws.uniform(-5.5, -3, length).astype(np.float32),
                rewards[number][index] if rewards else float(draws.normal()),
            )
            for index, length in enumerate([1, MAX_NEW, *draws.integers(2, MAX_NEW, 2).tolist()])
        ]
        prompt = draws.integers(0, 64, size).astype(np.int32)
        episodes = tuple(
            Episode(
                (replace(Branch.given(prompt, ids), logprobs=logprobs),),
                "length" if len(ids) == MAX_NEW else "stop",
                score=Score(reward),
            )
            for ids, logprobs, reward in drawn
        )
        groups.append(Group(number, Prompt(Row("", "", "", None, {}), "", prompt), episodes))
    return groups


def with_gaps(groups, is_sampled):
    """Count as sampled only the tokens whose positions pass that test."""

    def marked(episode):
        sampled = is_sampled(np.arange(len(episode.ids)))
        return replace(episode, branches=(replace(episode.branches[0], sampled=sampled),))

    return [replace(group, episodes=tuple(map(marked, group.episodes))) for group in groups]


def score(learner, pairs):
    """Give the learner's log-probabilities of each (prompt, completion), joined."""
    samples = [TrainingSample.of(0, np.array(prompt), np.array(ids)) for prompt, ids in pairs]
    return np.concatenate([scores.logprobs for scores in learner.forward(samples)])


def pairs_of(groups):
    return [(group.prompt.ids, completion.ids) for group in groups for completion in group.episodes]


def samples_of(lengths):
    """Make samples from each group's prompt length and completion lengths."""
    members = [(group, prompt, own) for group, (prompt, owns) in enumerate(lengths) for own in owns]
    return [
        TrainingSample.of(group, 1000 * group + np.arange(prompt), np.arange(-own, 0) - 1000 * n)
        for n, (group, prompt, own) in enumerate(members)
    ]
