"""Loading `algorithm.loss`, and refusing one whose result would depend on the packing."""

import math

import jax
import numpy as np

from grpojax.config.own_function import OwnFunction
from grpojax.config.schema import Config
from grpojax.errors import Refusal
from grpojax.learner.own_loss import COSTLY, USUAL, OwnLoss
from grpojax.runtime.masking import describe


def own_loss_of(config: Config) -> OwnLoss | None:
    """Load any loss of the user's, and trace it. That takes no device."""
    rollout = config.rollout
    groups = math.ceil(rollout.prompts_per_step / config.train.minibatches)
    bounds = rollout.max_new_tokens, groups * rollout.group_size
    if not config.algorithm.loss:  # A `Trainer` may get any, so it is planned for the costliest.
        costliest = OwnLoss(lambda logprobs, **_: logprobs, frozenset(COSTLY), *bounds)
        return costliest if config.run.own_loop else None
    function = OwnFunction(config.algorithm.loss, "algorithm.loss", USUAL, (*COSTLY, "step"))
    loss = OwnLoss(function, frozenset(filter(function.wants, (*USUAL, *COSTLY))), *bounds)
    try:
        _ = loss.metric_names
    except Exception as error:
        raise Refusal(f"algorithm.loss raised {describe(error)}") from None
    return loss


def check_elementwise(loss: OwnLoss | None) -> None:
    """See that each token's loss and gradient are the same among others as alone."""
    if not loss or "mask" in loss.wants:
        return
    draws = np.random.default_rng(0)
    inputs = {
        name: draws.uniform(-1, -0.5, (3, 8)).astype(np.float32) for name in (*USUAL, *COSTLY)
    }
    inputs["advantages"] = draws.normal(size=(3, 8)).astype(np.float32)
    inputs["entropy"] = -inputs["entropy"]

    def with_gradient(arrays: dict[str, jax.Array]) -> list[jax.Array]:
        step = jax.numpy.asarray(1)
        value, backward = jax.vjp(lambda x: loss.apply(step, x)[0].astype(np.float32), arrays)
        return [value, backward(jax.numpy.ones_like(value))[0]["logprobs"]]

    singly = {name: x.reshape(-1, 1, 1) for name, x in inputs.items()}
    together, alone = jax.jit(lambda: (with_gradient(inputs), jax.vmap(with_gradient)(singly)))()  # type: ignore[arg-type]
    if not np.allclose(np.ravel(together), np.ravel(alone), 1e-3, 1e-5, equal_nan=True):
        raise Refusal(
            "algorithm.loss: a token's loss depends on other tokens, but the function gets packed "
            "rows of several sequences. Give it a `mask` parameter, and it gets one whole sequence "
            "at a time. Statistics of the batch belong in algorithm.advantage."
        )
