"""The doctor command."""

import json
import os
import textwrap
from argparse import Namespace

from grpojax.doctor.checks import examine
from grpojax.text import printable


def doctor_command(args: Namespace) -> int:
    """Print each check as it ends, or all as JSON."""
    checks = []
    is_path = args.python and os.sep in args.python
    for check in examine(os.path.abspath(args.python) if is_path else args.python):
        checks.append(check)
        if not args.json:
            detail = textwrap.indent(printable(check.detail), " " * 22).lstrip()
            print(f"{check.status:<9}{check.check:<13}{detail}", flush=True)
    if args.json:
        print(json.dumps([check._asdict() for check in checks]))
    return int(any(check.status == "failed" for check in checks))
