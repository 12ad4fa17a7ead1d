"""Reading and writing YAML 1.2, in which `1e-6` is a number and a repeated key is an error."""

import io
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.resolver import VersionedResolver

from grpojax.errors import Refusal
from grpojax.runtime.text import decode

_TAG = "tag:yaml.org,2002:"
_MAX_NODES = 100_000
_OLDER_BOOLEANS = re.compile("(?:[Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF)$")


class _Resolver(VersionedResolver):
    """Also knows YAML 1.1's booleans: as text, `enable_thinking: no` would count as true."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for first in "yYnNoO":
            self.versioned_resolver.setdefault(first, []).append((_TAG + "bool", _OLDER_BOOLEANS))


class _Constructor(SafeConstructor):
    """Leaves a date as text, since a config must be storable as JSON."""


_Constructor.add_constructor(_TAG + "timestamp", SafeConstructor.construct_yaml_str)


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.Constructor, yaml.default_flow_style = _Resolver, _Constructor, False
    yaml.representer.ignore_aliases = lambda _: True
    yaml.representer.sort_base_mapping_type_on_output = False
    return yaml


def parse(text: str, name: str) -> Any:
    """Read one YAML document into plain values that share nothing."""
    budget = iter(range(_MAX_NODES))

    def unshared(value: Any) -> Any:
        if next(budget, None) is None:
            raise Refusal(f"{name} holds more than {_MAX_NODES:,} values once its aliases expand.")
        if isinstance(value, dict):
            return {key: unshared(item) for key, item in value.items()}
        return [unshared(item) for item in value] if isinstance(value, list) else value

    try:
        return unshared(_yaml().load(text))
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " (indent with spaces, not tabs)" if "'\\t'" in str(error.problem) else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        problem = problem.partition(" with value")[0]  # A repeated key's values may be secret.
        raise Refusal(f"{name}{line}: {problem}{hint}.") from None
    except (YAMLError, ValueError, RecursionError) as error:
        raise Refusal(f"{name} is not usable YAML: {error}") from None


def read(file: Path) -> Any:
    """Parse a file, in any Unicode encoding."""
    return parse(decode(file.read_bytes(), str(file)), str(file))


def write(tree: Any) -> str:
    """Write plain values so that `parse` gives them back."""
    _yaml().dump(tree, text := io.StringIO())
    return text.getvalue()
