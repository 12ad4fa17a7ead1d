"""verl's tools: `BaseTool` classes from its YAML file, and functions under `@function_tool`."""

import importlib
import sys
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from grpojax.chat.schemas import Schema
from grpojax.config import yaml_text
from grpojax.config.functions import load_function, load_module
from grpojax.environments.adapters import verl_stand_in
from grpojax.errors import Refusal
from grpojax.runtime import masking
from grpojax.runtime.masking import describe
from grpojax.runtime.plain_data import copied
from grpojax.types import Row

_KEY = "environment.tools"
_FUNCTION_TOOLS = "verl.tools.function_tool"
_registered_by: dict[ModuleType, list[Any]] = {}
"""A file is run once, and so registers its tools only the first time that it is read."""


class ClassTool:
    """One entry of the file. All episodes share its object, as they do in verl."""

    def __init__(self, entry: Any, file: Path) -> None:
        if not (isinstance(entry, Mapping) and isinstance(entry.get("class_name"), str)):
            raise Refusal(f"{_KEY}: each entry of {file} needs a `class_name`.")
        config, stated = entry.get("config") or {}, entry.get("tool_schema")
        module, _, name = entry["class_name"].rpartition(".")
        beside = file.parent / f"{module.replace('.', '/')}.py"
        self.reference = f"{beside if beside.is_file() else module}:{name}"
        kind = load_function(self.reference, _KEY)
        try:
            if config.get("type", "native") != "native" or "${" in str(config):
                raise ValueError("its config must have `type: native`, and no ${...} to fill in")
            model = importlib.import_module("verl.tools.schemas").OpenAIFunctionToolSchema
            self._tool = kind(config=config, tool_schema=stated and model.model_validate(stated))
            self._execute = self._tool.execute
            self.schema = _schema(self._tool)
        except Exception as error:
            raise Refusal(f"{_KEY}: {name} in {file} cannot be made: {describe(error)}") from None

    def work(self, arguments: dict[str, Any], episode: SimpleNamespace) -> Callable[[], Any]:
        """Prepare a call. `episode` is the tool's `agent_data`."""

        async def call() -> Any:
            keywords = episode.tools_kwargs.get(self._tool.name) or {}
            name, _ = await self._tool.create(create_kwargs=keywords.get("create_kwargs") or {})
            try:
                return await self._execute(name, arguments, agent_data=episode)
            finally:
                await self._tool.release(name)

        return call

    def read(self, result: Any) -> tuple[list[Any], Any]:
        """Give a call's result, as parts, and its reward."""
        return _parts_and_reward(result)


class FunctionTool:
    """An entry of verl's registry of functions."""

    def __init__(self, entry: Any) -> None:
        self.schema, self._function = _schema(entry), entry.fn

    def work(self, arguments: dict[str, Any], episode: SimpleNamespace) -> Callable[[], Any]:
        """Prepare a call."""
        return partial(self._function, **arguments)

    def read(self, result: Any) -> tuple[list[Any], Any]:
        """Give a call's result, as parts, and its reward."""
        return _parts_and_reward(
            sys.modules[_FUNCTION_TOOLS].normalize_function_tool_return(result)
        )


VerlTool = ClassTool | FunctionTool


def read_classes(file: Path) -> list[ClassTool]:
    """Make the tools of verl's `tool_config_path`."""
    if not file.is_file():
        raise Refusal(f"{_KEY}: the file {file} does not exist.")
    tree = yaml_text.read(file)
    if not (isinstance(tree, Mapping) and isinstance(tree.get("tools"), list) and tree["tools"]):
        raise Refusal(f"{_KEY}: {file} must hold a list named `tools`, as verl's tool config does.")
    masking.learn(tree)
    verl_stand_in.install()
    return [ClassTool(entry, file) for entry in tree["tools"]]


def read_functions(file: Path) -> list[FunctionTool]:
    """Give the tools of verl's `function_tool_path`, in verl's order: by name."""
    verl_stand_in.install()
    registry = importlib.import_module(_FUNCTION_TOOLS).FUNCTION_TOOL_REGISTRY
    before, module = dict(registry), load_module(str(file), _KEY)
    new = [
        entry
        for name, entry in sorted(registry.items())
        if entry.fn.__module__ == module.__name__ or entry is not before.get(name)
    ]
    if not (entries := _registered_by.setdefault(module, new)):
        raise Refusal(
            f"{_KEY}: {file} has no function under verl's @function_tool. Name any other as "
            f"{file.name}:function."
        )
    return list(map(FunctionTool, entries))


def load_tool(reference: str) -> Callable[..., Any] | FunctionTool:
    """Load `file.py:function`, which is one of verl's if it stands under `@function_tool`."""
    file = Path(reference.rpartition(":")[0])
    if file.is_file() and b"verl" in file.read_bytes():
        verl_stand_in.install()
    function = load_function(reference, _KEY)
    registry = getattr(sys.modules.get(_FUNCTION_TOOLS), "FUNCTION_TOOL_REGISTRY", {})
    return next((FunctionTool(one) for one in registry.values() if one.fn is function), function)


def agent_data(row: Row) -> SimpleNamespace:
    """Make what the calls of one episode share."""
    return SimpleNamespace(
        messages=[],
        extra_fields={},
        metrics={},
        request_id=uuid.uuid4().hex,
        tools_kwargs=copied(_extra_info(row).get("tools_kwargs") or {}),
    )


def selection(row: Row) -> list[str]:
    """Name the tools to which a row limits itself, if it does."""
    return list(_extra_info(row).get("tool_selection") or ())


def _schema(tool: Any) -> Schema:
    return dict(tool.tool_schema.model_dump(exclude_unset=True, exclude_none=True))


def _parts_and_reward(result: Any) -> tuple[list[Any], Any]:
    response, reward, _ = result
    if response.video:
        raise ValueError("The result holds a video, and only text and images can be shown.")
    images = [{"type": "image", "image": image} for image in response.image or ()]
    return [*images, {"type": "text", "text": response.text or ""}], reward


def _extra_info(row: Row) -> Mapping[str, Any]:
    found = row.columns.get("extra_info")
    return found if isinstance(found, Mapping) else {}
