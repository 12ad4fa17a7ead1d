"""What a verl tool imports from verl, for hosts that do not have it.

pip will not install verl 0.9 beside this package, as it asks for an older transformers. A tool
needs only these few names of it.
"""

import sys
import uuid
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from pydantic import BaseModel


class OpenAIFunctionPropertySchema(BaseModel):
    """One argument. The order of the fields is the order in the prompt, here and below."""

    type: str | list[str]
    description: str | None = None
    enum: list[Any] | None = None


class OpenAIFunctionParametersSchema(BaseModel):
    """All arguments."""

    type: str
    properties: dict[str, OpenAIFunctionPropertySchema]
    required: list[str] = []


class OpenAIFunctionSchema(BaseModel):
    """A tool's name and what it takes."""

    name: str
    description: str
    parameters: OpenAIFunctionParametersSchema | None = None
    strict: bool = False


class OpenAIFunctionToolSchema(BaseModel):
    """A tool as a chat template gets it."""

    type: str
    function: OpenAIFunctionSchema


class ToolResponse(BaseModel):
    """A call's result."""

    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None


class BaseTool:
    """A subclass writes `execute`. Each call is `create`, `execute` and `release`."""

    def __init__(self, config: dict, tool_schema: OpenAIFunctionToolSchema | None) -> None:
        self.config = config
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> OpenAIFunctionToolSchema:
        """Give the schema. A subclass writes this if its YAML entry has none."""
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **_: Any) -> tuple[str, ToolResponse]:
        """Name a call."""
        return instance_id or uuid.uuid4().hex, ToolResponse()

    async def release(self, instance_id: str, **_: Any) -> None:
        """End a call."""


def rollout_trace_op(function: Any) -> Any:
    """Leave a method untraced."""
    return function


def install() -> None:
    """Answer to verl's module names, unless verl is installed."""
    if "verl" in sys.modules or find_spec("verl"):
        return
    for name in ("verl", "verl.tools", "verl.utils"):
        sys.modules[name] = ModuleType(name, __doc__)
        sys.modules[name].__path__ = []
    for name in ("verl.tools.base_tool", "verl.tools.schemas", "verl.utils.rollout_trace"):
        sys.modules[name] = sys.modules[__name__]
