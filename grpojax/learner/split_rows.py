"""Context parallelism by exchanging heads (arXiv 2309.14509). Axes: R rows, T tokens.

A row is cut into equal parts, one for each of some neighbours along the mesh's `fsdp` axis. To all
that works token by token, the experts and the head included, a part is a row like any other. For
what ties tokens together, the neighbours trade. With two of them, four tokens and four heads:

    device 0:  tokens 0 1, heads a b c d    →    tokens 0 1 2 3, heads a b
    device 1:  tokens 2 3, heads a b c d    →    tokens 0 1 2 3, heads c d

So attention and the delta rule see the packed row whole, with its shared prompts, and the results
are traded back. Every device has the row's few numbers for each token, and so computes its loss.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from grpojax.models.sharding import MESH_AXES, constrain

BY_ROWS = PartitionSpec(MESH_AXES["rows"])


@dataclass(frozen=True)
class RowSplit:
    """Each row lies on so many `ways` of the mesh's devices. With one, no method does anything."""

    mesh: Mesh
    ways: int = 1

    def cut(self, tree: Any, axis: int = 0) -> Any:
        """Make each array's axes [R, T], from `axis` on, into [R × ways, T / ways]."""

        def parts(x: jax.Array) -> jax.Array:
            at = axis % x.ndim
            return x.reshape(*x.shape[:at], x.shape[at] * self.ways, -1, *x.shape[at + 2 :])

        return jax.tree.map(parts, tree) if self.ways > 1 else tree

    def joined(self, tree: Any) -> Any:
        """Undo `cut` on each array's last two axes, and give the whole to every device."""

        def rows(x: jax.Array) -> jax.Array:
            return constrain(x, self.mesh).reshape(*x.shape[:-2], -1, x.shape[-1] * self.ways)

        return jax.tree.map(rows, tree) if self.ways > 1 else tree

    def repeated(self, tree: Any) -> Any:
        """Give every part what its whole row has in each array."""
        return jax.tree.map(lambda x: x.repeat(self.ways, 0), tree) if self.ways > 1 else tree

    def on_whole_rows(
        self,
        function: Callable[..., jax.Array],
        heads: PartitionSpec,
        by_head: Sequence[Any],
        by_row: Any,
        *shared: jax.Array,
    ) -> jax.Array:
        """Call `function(*by_head, by_row, *shared)` on each device's row and heads.

        `by_head` and the result are cut, and have their heads after their tokens. `by_row` is not.
        """

        def local(*inputs: Any) -> jax.Array:
            own, whole = jax.tree.map(lambda x: x[0], inputs[:2])
            found = function(*jax.tree.map(self._to_heads, own), whole, *inputs[2])
            return self._traded(found, split_axis=0, concat_axis=1)[None]

        places = heads, BY_ROWS, PartitionSpec()
        split = partial(jax.shard_map, mesh=self.mesh, in_specs=places, out_specs=heads)
        return split(local, check_vma=False)(by_head, self.repeated(by_row), shared)

    def own_heads(self, by_head: jax.Array) -> jax.Array:
        """Inside such a `function`, take this device's share of an array's first axis."""
        if self.ways == 1:
            return by_head
        count, number = len(by_head) // self.ways, jax.lax.axis_index("fsdp") % self.ways
        return jax.lax.dynamic_slice_in_dim(by_head, number * count, count)

    def _to_heads(self, x: jax.Array) -> jax.Array:
        """Key-value heads that are too few to go round are repeated first."""
        if (copies := self.ways // math.gcd(x.shape[1], self.ways)) > 1:
            x = jnp.repeat(x, copies, axis=1)
        return self._traded(x, split_axis=1, concat_axis=0)

    def _traded(self, x: jax.Array, split_axis: int, concat_axis: int) -> jax.Array:
        if self.ways == 1:
            return x
        groups = np.arange(self.mesh.shape["fsdp"]).reshape(-1, self.ways).tolist()
        traded: jax.Array = jax.lax.all_to_all(
            x, "fsdp", split_axis, concat_axis, axis_index_groups=groups, tiled=True
        )
        return traded
