"""The learner's jitted programs, with their shardings and donations."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from grpojax.learner.forward import ForwardPass, Scores, Summed
from grpojax.learner.head import Part
from grpojax.learner.loss import Loss, Targets
from grpojax.learner.optimizer import AdamW, adamw, fresh_adam
from grpojax.learner.packing import Microbatch
from grpojax.models.sharding import replicated, shardings
from grpojax.models.tensors import Params


def place_batch(batch: Microbatch, put: Callable[..., Any]) -> Microbatch:
    """Give each device its row, through `put(array, *axes)`.

    All get all token ids, since each holds a slice of every token's embedding.
    """
    rows: Microbatch = jax.tree.map(lambda array: put(array, "rows"), batch._replace(tokens=None))
    return rows._replace(tokens=put(batch.tokens))


@lru_cache(maxsize=16)
def scoring_program(forward: ForwardPass) -> jax.stages.Wrapped:
    """Give each slot's log-probability and any value. A classifier has only values."""

    def score(params: Params, batch: Microbatch) -> tuple[jax.Array, jax.Array | None]:
        scores = forward(params, batch)
        if forward.architecture.classifier:  # Unused, the vocabulary's head is not computed.
            return jnp.zeros(batch.used.shape), scores.values_RT
        return scores.logprobs_KRT[-1], scores.values_RT

    options = forward.architecture.numerics.compiler_options
    return jax.jit(score, out_shardings=replicated(forward.mesh), compiler_options=options)


class Programs:
    """What the learner runs on devices for an update."""

    def __init__(self, forward: ForwardPass, optimizer: AdamW) -> None:
        self._forward = forward
        tensors, everywhere = forward.architecture.tensors, replicated(forward.mesh)
        places = shardings(forward.architecture, forward.mesh)
        trained = {name: places[name] for name, tensor in tensors.items() if tensor.trainable}
        adam = {"count": everywhere, "mu": trained, "nu": trained}

        options = forward.architecture.numerics.compiler_options
        self.accumulate = jax.jit(
            self._accumulate,
            donate_argnums=0,
            out_shardings=(trained, everywhere, None),
            compiler_options=options,
        )
        self.zeros = jax.jit(optax.tree.zeros_like, out_shardings=trained)
        self.norm = jax.jit(optax.tree.norm, out_shardings=everywhere)
        self.fresh_adam = jax.jit(fresh_adam, out_shardings=adam)
        self.apply = jax.jit(
            partial(adamw, optimizer), donate_argnums=(0, 1), out_shardings=(trained, adam)
        )

    def _accumulate(
        self,
        gradient: Params,
        trainable: Params,
        frozen: Params,
        batch: Microbatch,
        targets: Targets,
        loss: Loss,
    ) -> tuple[Params, dict[str, jax.Array], jax.Array | None]:
        """Add one micro-batch's gradient to the update's.

        Also give its sums, and the gradient for its images' features if the tower is trained.
        """
        tower, images = self._forward.architecture.spec.tower, batch.images

        def of_slots(scores: Scores, part: Part) -> Summed:
            return loss(scores, part(targets), part(batch.sequence))

        def of_weights(trainable: Params, features: jax.Array | None) -> Summed:
            share, seen = targets.weight.sum(), batch
            if images and features is not None:
                seen = batch._replace(images=images._replace(features=features))
            return self._forward.loss(frozen | trainable, seen, of_slots, loss.by_token, share)

        features = images.features if images and tower and tower.trained else None
        total, backward, sums = jax.vjp(of_weights, trainable, features, has_aux=True)
        # Through references each layer adds its part in place, so no second gradient exists.
        accumulators = jax.tree.map(jax.new_ref, (gradient, optax.tree.zeros_like(features)))
        backward.with_refs(*accumulators)(jnp.ones_like(total))  # type: ignore[attr-defined]
        gradient, d_features = jax.tree.map(jax.freeze, accumulators)
        return gradient, sums, d_features


programs_for = lru_cache(maxsize=16)(Programs)
"""A later run in this process reuses the programs. Each compiles once for each loss and size."""
