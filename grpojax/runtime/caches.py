"""What is kept between runs, so that a restart does not compile everything again."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path:
    """Give a folder that outlasts runs, and is safe to delete."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "grpojax", name)


def keep_compilations() -> None:
    """Have JAX store its compiled programs, unless the user has chosen a folder for them."""
    import jax  # Commands that only read rows do without it.

    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder("xla")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
