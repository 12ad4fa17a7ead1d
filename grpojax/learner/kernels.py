"""Choosing the fast kernels at a run's start, by trying each against its operation's plain form."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from grpojax.learner import trials
from grpojax.models.ops.kernels import FEATURES, MOSAIC, WIDEST_HEAD, Candidates, Kernels
from grpojax.models.ops.tiles import kernels_for
from grpojax.models.spec import Spec
from grpojax.runtime.hosts import Hosts

TOLERANCE = 0.05
"""The relative error allowed. Rounding to bfloat16 gives about a tenth of it."""
log = logging.getLogger(__name__)


class Target(NamedTuple):
    """What decides which kernels can serve a run in bfloat16.

    `capability` is the GPU's, or None if we do not know its model. `longest` counts the tokens of
    the longest sequence.
    """

    capability: tuple[int, int] | None
    longest: int
    deterministic: bool = False

    @property
    def may_be_hopper(self) -> bool:
        """Our own kernels use instructions that neither older nor newer GPUs have."""
        return self.capability in (None, (9, 0))


class Operation(NamedTuple):
    """How messages call it, the kernels that may serve a model, and how one of them is tried."""

    name: str
    candidates: Callable[[Spec, Target], Sequence[Any]]
    trials: Callable[[Any, Spec], Iterable[trials.Trial]]
    remedy: str


def _for_attention(spec: Spec, target: Target) -> Sequence[Any]:
    if spec.head_size > WIDEST_HEAD:
        return []
    is_old = target.capability is not None and target.capability < (9, 0)
    cudnn = kernels_for(spec.windows, target.longest, target.deterministic, is_old)
    if not (target.may_be_hopper and {size for _, size in spec.cached_layers()} <= {64, 128}):
        return cudnn
    return [MOSAIC, *cudnn] if target.deterministic else [*cudnn, MOSAIC]


def _for_paged_attention(spec: Spec, target: Target) -> Sequence[Any]:
    fits = all(size % FEATURES == 0 and size <= WIDEST_HEAD for _, size in spec.cached_layers())
    return [MOSAIC] if fits and target.may_be_hopper else []


def _for_experts(spec: Spec, target: Target) -> Sequence[Any]:
    fits = spec.experts and not (spec.experts.size % FEATURES or spec.hidden % FEATURES)
    return [MOSAIC] if fits and target.may_be_hopper else []


def _for_delta_rule(spec: Spec, target: Target) -> Sequence[Any]:
    """Larger keys would not leave the two states in a thread block's registers."""
    delta = spec.delta_net
    fits = delta and delta.key_size in (64, 128) and delta.value_size % FEATURES == 0
    return [MOSAIC] if fits and target.may_be_hopper else []


_NEWER_JAX = "It needs a Hopper GPU and JAX 0.11, and so Python 3.12 or later."
OPERATIONS = {
    "attention": Operation(
        "attention", _for_attention, trials.attention, "Upgrade the nvidia-cudnn package."
    ),
    "experts": Operation("experts", _for_experts, trials.experts, _NEWER_JAX),
    "delta_rule": Operation("the delta rule", _for_delta_rule, trials.delta_rule, _NEWER_JAX),
    "paged_attention": Operation(
        "the JAX engine's attention", _for_paged_attention, trials.paged_attention, _NEWER_JAX
    ),
}
"""Every operation that has a fast kernel, by its field in `Kernels`."""
OF_LEARNER, OF_ENGINE = ("attention", "experts", "delta_rule"), ("experts", "paged_attention")


def candidates_for(
    spec: Spec, target: Target, operations: Iterable[str] = tuple(OPERATIONS)
) -> Candidates:
    """List the kernels that could serve a model."""
    found = {key: OPERATIONS[key].candidates(spec, target) for key in operations}
    return {key: kernels for key, kernels in found.items() if kernels}


def agreed_kernels(candidates: Candidates, spec: Spec, hosts: Hosts) -> Kernels:
    """All hosts run one program, so a kernel that fails on any is used on none."""
    own = {key: choose_kernel(key, kernels, spec) for key, kernels in candidates.items()}
    everyones = hosts.gather(lambda: own)
    return Kernels(**{k: x for k, x in own.items() if all(host[k] == x for host in everyones)})


def choose_kernel(operation: str, candidates: Sequence[Any], spec: Spec) -> Any:
    """Give the first kernel that runs and is right, or None for the plain form."""
    name, _, _, remedy = OPERATIONS[operation]
    for kernel, following in zip(candidates, [*candidates[1:], "the plain form"], strict=False):
        if not (fault := kernel_fault(operation, kernel, spec)):
            return kernel
        message = "The kernel for %s (%s) %s. Using %s, which is slower. %s"
        log.warning(message, name, kernel, fault, following, remedy)
    return None


def kernel_fault(operation: str, kernel: Any, spec: Spec) -> str | None:
    """Say what is wrong with a kernel on this host, if anything is."""
    try:
        error = kernel_error(operation, kernel, spec)
    except Exception as failure:
        return f"does not run here ({failure!s:.300})"
    return None if error < TOLERANCE else f"is off by {error:.3f} of its result"


def kernel_error(operation: str, kernel: Any, spec: Spec) -> float:
    """Measure a kernel's largest relative error, in any part of its result and its gradients."""
    errors = []
    for trial in OPERATIONS[operation].trials(kernel, spec):
        for found, wanted in zip(*jax.device_get((trial.fast(), trial.plain())), strict=True):
            parts = (np.array_split(x, trial.parts) for x in (found - wanted, wanted))
            sizes = np.array([list(map(np.linalg.norm, some)) for some in parts])
            errors.append(sizes[0] / np.maximum(sizes[1], np.finfo(np.float32).tiny))
    return float(np.max(np.concatenate(errors)))
