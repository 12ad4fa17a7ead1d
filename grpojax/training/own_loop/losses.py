"""The loss that a call of `forward_backward` names, as the learner takes it."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from grpojax.algorithms.own_loss import check_elementwise, own_loss_of
from grpojax.config.functions import FROM_PYTHON, standing_for
from grpojax.config.schema import Config
from grpojax.errors import Refusal
from grpojax.learner import terms
from grpojax.learner.loss import Loss, Term
from grpojax.learner.own_loss import COSTLY, USUAL, OwnLoss
from grpojax.runtime.plain_data import digest

_FIELDS = {"engine_logprobs": "logprobs", "advantages": "advantages"}
"""A `Datum`'s optional fields, by the keywords under which a function gets them."""


class Chosen(NamedTuple):
    """A loss, the fields of a `Datum` that it reads, and whether an advantage of 0 makes it 0."""

    loss: Loss
    needs: tuple[str, ...]
    follows_advantage: bool = False


class Losses:
    """Finds the named losses and users' functions, each of which is compiled once.

    A function goes by what it computes. So a new lambda in each step compiles nothing new, and an
    old function whose global variable has changed is not taken for what it was.
    """

    def __init__(self, config: Config) -> None:
        low, high = config.algorithm.clip_low, config.algorithm.clip_high
        ratio, ppo = terms.ratio_to_engine(), terms.clipped(low, high, config.algorithm.dual_clip)
        of_a_policy = {
            "importance_sampling": (ratio, terms.clipped(math.inf, math.inf, None)),
            "ppo": (ratio, ppo, terms.log_clipping(low, high)),
            "cispo": (ratio, terms.cispo(high), terms.log_clipping(math.inf, high)),
        }
        self._named = {"cross_entropy": Chosen(_loss(terms.cross_entropy()), ())}
        for name, listed in of_a_policy.items():
            self._named[name] = Chosen(_loss(*listed), tuple(_FIELDS.values()), True)
        self._config, self._functions = config, dict[str, Chosen]()

    def __call__(self, loss: str | Callable[..., Any]) -> Chosen:
        """Look a loss up, or refuse it."""
        if callable(loss):
            return self._of_function(loss)
        if loss not in list(self._named):
            raise Refusal(f"loss is a function or one of {list(self._named)}, not {loss!r:.60}.")
        return self._named[loss]

    def _of_function(self, function: Callable[..., Any]) -> Chosen:
        reference = f"{FROM_PYTHON}:loss"
        with standing_for({reference: function}):
            own = own_loss_of(self._config.changed("algorithm", loss=reference))
        assert own
        # A compiled loss is traced again for each size of row, by when its first function may
        # compute something else. So it calls the latest, which has just been seen to be its equal.
        self._latest = own.function
        program, needs = _traced(own)
        if program not in self._functions:
            check_elementwise(own)
            lasting = replace(own, function=lambda **inputs: self._latest(**inputs))
            self._functions[program] = Chosen(_loss(terms.own(lasting)), needs)
        return self._functions[program]


def _loss(*listed: Term) -> Loss:
    return Loss((*listed, terms.log_fresh_gap()))


def _traced(own: OwnLoss) -> tuple[str, tuple[str, ...]]:
    """Hash a function's program with its gradient's, and name the optional fields that it uses."""

    def with_gradient(inputs: dict[str, jax.Array], step: int) -> Any:
        def total(logprobs: jax.Array, entropy: jax.Array) -> Any:
            results = own.apply(step, inputs | {"logprobs": logprobs, "entropy": entropy})
            return results[0].sum(dtype=jnp.float32), results

        return jax.grad(total, (0, 1), has_aux=True)(inputs["logprobs"], inputs["entropy"])

    kinds = dict.fromkeys([*USUAL, *COSTLY], "float32") | {"mask": "bool"}
    inputs = {name: jax.ShapeDtypeStruct((1, own.length), kinds[name]) for name in sorted(kinds)}
    traced = jax.jit(with_gradient).trace(inputs, 1)
    jaxpr = traced.jaxpr.jaxpr
    used = {id(x) for one in jaxpr.eqns for x in one.invars} | set(map(id, jaxpr.outvars))
    names = [name for name, x in zip(inputs, jaxpr.invars, strict=False) if id(x) in used]
    program = digest([traced.lower().as_text(), sorted(own.wants), names])
    return program, tuple(_FIELDS[name] for name in names if name in _FIELDS)
