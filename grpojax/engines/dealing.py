"""Giving replicas even work. Only counts decide, so every host and every run deals alike."""

from collections.abc import Sequence

from grpojax.engines.engine import Request

_WEIGHTS_IN_TOKENS = 2048
"""A new token's products cost about as much as attending to this many cached tokens."""


def deal(requests: Sequence[Request], replicas: int, new_tokens: int) -> list[list[int]]:
    """List each replica's requests in their order. The costliest go first, to the least loaded."""
    costs = [
        sum(
            _WEIGHTS_IN_TOKENS + len(request.prompt) + len(earlier) + new_tokens // 2
            for _, earlier in request.completions()
        )
        for request in requests
    ]
    loads = [0] * replicas
    shares: list[list[int]] = [[] for _ in loads]
    for index in sorted(range(len(requests)), key=lambda index: -costs[index]):
        replica = loads.index(min(loads))
        shares[replica].append(index)
        loads[replica] += costs[index]
    return [sorted(share) for share in shares]
