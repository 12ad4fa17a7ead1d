"""YAML as people mean it: `1e-6` is a number, `010` is ten, and a repeated key is an error."""

import re
from typing import Any

import yaml

from grpojax.errors import Refusal

_TAG = "tag:yaml.org,2002:"
_MAX_NODES = 100_000


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                if key.value in seen:
                    problem = f"the key {key.value!r} is repeated; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {
    first: [rule for rule in rules if rule[0][len(_TAG) :] not in ("int", "float", "timestamp")]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver(_TAG + "int", re.compile(r"[-+]?\d+(_\d+)*$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    _TAG + "float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"), list("-+.0123456789")
)
_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))


class _Dumper(yaml.SafeDumper):
    """Quotes every string that this loader, or a YAML 1.1 one, would read as something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


for _first, _rules in _Loader.yaml_implicit_resolvers.items():
    for _tag, _pattern in _rules:
        _Dumper.add_implicit_resolver(_tag, _pattern, [_first])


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
        return unshared(yaml.load(text, _Loader))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " (indent with spaces, not tabs)" if "'\\t'" in str(error.problem) else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise Refusal(f"{name}{line}: {problem}{hint}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise Refusal(f"{name} is not usable YAML: {error}") from None


def write(tree: Any) -> str:
    """Write plain values so that `parse` gives them back."""
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
