"""The tools and environments that a config names, and which of them a row gets."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from grpojax.chat.schemas import Schema, name_of, row_schemas, schema_of
from grpojax.config.environment import EnvironmentConfig
from grpojax.config.functions import load_function, script_files, source_file
from grpojax.environments import children
from grpojax.environments.adapters import mcp_servers, openenv, python_tool, verl_tools
from grpojax.environments.adapters.verl_tools import VerlTool
from grpojax.environments.kinds import FACTORY_KEY, Kind, of_factory
from grpojax.errors import Refusal
from grpojax.runtime.awaiting import begun
from grpojax.types import CALL_REWARDS, Row

T = TypeVar("T")


@dataclass(frozen=True)
class Tool:
    """Either a `function`, or a tool of the episode's object of that `kind`."""

    schema: Schema
    function: Callable[..., Any] | VerlTool | None = None
    kind: Kind | None = None


class Catalog:
    """`files` are those that the code came from. A row's `tools` count only `with_row_tools`."""

    def __init__(self, config: EnvironmentConfig, with_row_tools: bool = True) -> None:
        self.config, self.with_row_tools = config, with_row_tools
        self._tools: list[Tool] = []
        self._shared: list[Kind] = []
        references, self.files = list(config.factories.values()), []
        for entry in config.tools:
            if entry == python_tool.NAME:
                self._share(python_tool.kind(config.timeout_seconds))
            elif entry.lower().endswith((".yaml", ".yml")):
                found = verl_tools.read_classes(Path(entry))
                self._tools += [Tool(tool.schema, tool) for tool in found]
                references += [tool.reference for tool in found]
                self.files.append(Path(entry))
            elif entry.endswith(".py"):
                self._tools += [Tool(x.schema, x) for x in verl_tools.read_functions(Path(entry))]
                self.files.append(Path(entry))
            else:
                tool = verl_tools.load_tool(entry)
                schema = (
                    tool.schema
                    if isinstance(tool, VerlTool)
                    else schema_of(tool, "environment.tools")
                )
                self._tools.append(Tool(schema, tool))
                references.append(entry)
        for server in config.mcp:
            self._share(_waited_for(mcp_servers.kind(server, config.timeout_seconds)))
            self.files += script_files(server) if isinstance(server, list) else []
        self._kinds = {
            name: _waited_for(of_factory(load_function(reference, FACTORY_KEY), config))
            for name, reference in config.factories.items()
        }
        if config.openenv:
            self._kinds[""] = _waited_for(openenv.kind(config))
        self._own_tools = {kind: _tools_of(kind) for kind in self._kinds.values()}
        self.files += filter(None, map(source_file, references))
        for own in self._own_tools.values() or [[]]:
            names = [name_of(tool.schema) for tool in (*self._tools, *own)]
            if twice := [name for name in names if names.count(name) > 1]:
                raise Refusal(f"environment: two tools are named {twice[0]!r}. Rename one.")

    @property
    def has_call_rewards(self) -> bool:
        """Whether a tool can give a reward for a call."""
        return any(isinstance(tool.function, VerlTool) for tool in self._tools)

    def kind(self, row: Row) -> Kind | None:
        """Give the environment of a row, which is its `environment` column's if there are many."""
        if not isinstance(self.config.factory, Mapping):
            return self._kinds.get("")
        if (name := str(row.columns.get("environment"))) not in self._kinds:
            raise Refusal(
                f"{row.origin}: its `environment` column is {name:.60}, and must be one of "
                f"{', '.join(self._kinds)}."
            )
        return self._kinds[name]

    def kinds(self, row: Row) -> list[Kind]:
        """Give all that a row's episodes open, in order. Its environment is the last."""
        return list(filter(None, [*self._shared, self.kind(row)]))

    def tools(self, row: Row) -> dict[str, Tool]:
        """Give the tools that a row's episodes can call."""
        kind, chosen = self.kind(row), self.has_call_rewards and verl_tools.selection(row)
        found = {
            name_of(t.schema): t for t in (*self._tools, *(self._own_tools[kind] if kind else ()))
        }
        if unknown := [name for name in chosen or () if name not in found]:
            raise Refusal(f"{row.origin}: extra_info.tool_selection names no tool: {unknown[0]!r}.")
        return {name: found[name] for name in chosen or found}

    def schemas(self, row: Row) -> list[Schema]:
        """Give the tools that a row's prompt shows: those, and then its own."""
        shown = {name: tool.schema for name, tool in self.tools(row).items()}
        own = row_schemas(row) if self.with_row_tools else []
        return list((shown | {name_of(schema): schema for schema in own}).values())

    def described(self) -> list[Any]:
        """List all that `schemas` rests on, apart from the row."""
        own = {name: kind.schemas for name, kind in self._kinds.items()}
        return [[tool.schema for tool in self._tools], own, self.with_row_tools]

    def reset_keywords(self, row: Row, kind: Kind) -> dict[str, Any]:
        """Give the columns that `reset` takes. The one that chose the environment is left out."""
        parameters, columns = kind.reset.parameters, dict(row.columns)
        if isinstance(self.config.factory, Mapping):
            del columns["environment"]
        if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
            return columns
        return {name: value for name, value in columns.items() if name in parameters}

    def rewards(self) -> dict[str, Callable[[Row], bool]]:
        """Name the rewards that episodes earn by themselves, each with a test for its rows."""

        def is_of(name: str, row: Row) -> bool:
            return bool((kind := self.kind(row)) and kind.name == name)

        found: dict[str, Callable[[Row], bool]] = {
            kind.name: partial(is_of, kind.name) for kind in self._kinds.values() if kind.reward
        }
        return found | ({CALL_REWARDS: lambda row: True} if self.has_call_rewards else {})

    def check(self, rows: Sequence[Row]) -> None:
        """Refuse a row on which its environment could not be reset."""
        if not self._kinds:
            return
        for row in rows:
            kind = self.kind(row)
            assert kind
            try:
                kind.reset.bind(**self.reset_keywords(row, kind))
            except TypeError as error:
                raise Refusal(
                    f"{row.origin}: {kind.name}.reset cannot be called on its columns: {error}."
                ) from None

    def _share(self, kind: Kind) -> None:
        self._shared.append(kind)
        self._tools += _tools_of(kind)


def _tools_of(kind: Kind) -> list[Tool]:
    return [Tool(schema, kind=kind) for schema in kind.schemas]


def _waited_for(work: Awaitable[T]) -> T:
    with children.marking():
        return begun(work, "episodes").result()
