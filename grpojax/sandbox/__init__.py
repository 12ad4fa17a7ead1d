"""Running a model's Python code where it can reach nothing of the user's.

A `Sandbox` keeps one interpreter running, which is `forker.py`. For each piece of code that one
forks a `Process`, which confines itself before it hears of the code. Its files are fenced by
bubblewrap's namespaces or else by Landlock, and `filters.py` lists the system calls that are left.
"""

from grpojax.sandbox.process import Limits, Process, SandboxBroken, Stopped
from grpojax.sandbox.sandbox import Sandbox

__all__ = ["Limits", "Process", "Sandbox", "SandboxBroken", "Stopped"]
