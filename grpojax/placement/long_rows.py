"""The ways to fit a row that is too long for one GPU, in the order of what they cost.

For Qwen3-8B and rows of 65,536 tokens, by counts of bytes and operations: sharing a row within a
host adds 1% or 2% to the gradient's time, and computing attention again 18%. Moving the layers'
inputs to the host adds up to 10%, but pins tens of GiB there, which the plan cannot be sure of.
"""

from collections.abc import Iterator

from grpojax.config.schema import Config
from grpojax.models.spec import Spec
from grpojax.placement.compatibility import CONTEXTS, context_fault


def ways_to_fit(config: Config, spec: Spec, gpus: int, hosts: int) -> Iterator[Config]:
    """Yield the config with each `context` and `rematerialize` that it leaves to `auto`.

    The first has neither. Rows span hosts only as a last resort, since we do not know the network.
    """
    mesh, stated = config.train.mesh, config.train.rematerialize
    contexts = [1 if mesh.context == "auto" else mesh.context]
    if mesh.context == mesh.fsdp == "auto":
        more = (n for n in CONTEXTS[1:] if n * mesh.tensor <= gpus * hosts)
        contexts += [n for n in more if not context_fault(spec, mesh.tensor, n)]
    near = [n for n in contexts if n * mesh.tensor <= gpus or n == contexts[0]]
    for group in (near, contexts[len(near) :]):
        for rematerialize in ("auto", "fully", "offload") if stated == "auto" else (stated,):
            for context in group:
                own = mesh.model_copy(update={"context": context})
                yield config.changed("train", mesh=own, rematerialize=rematerialize)
