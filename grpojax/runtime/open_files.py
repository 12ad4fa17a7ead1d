"""The limit on open files, which is usually 1,024."""

import resource
from contextlib import suppress

_MOST = 2**20


def allow_many_open_files() -> None:
    """Raise it. A sandboxed process takes three, and a connection within this process two."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST if hard == resource.RLIM_INFINITY else min(_MOST, hard)
    if 0 <= soft < wanted:
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
