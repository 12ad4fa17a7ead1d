"""The ways in which models write tool calls. A call is read whole and exactly, or not at all."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from grpojax.chat.calls import ARGUMENTS, read_call
from grpojax.chat.embedded import STRICT_JSON, parsed

Parameters = Mapping[str, Mapping[str, Any]]
"""For each tool's name, its parameters' schemas by their names."""
Read = tuple[list[dict[str, Any]], int]
"""One call or several, and where they end."""
_CLOSING = re.compile(r"\s*</tool_call>\s*")
_FUNCTION = re.compile(r"<function=([^>\n]+)>")
_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.S
)
_FUNCTION_END = re.compile(r"\s*</function>\s*</tool_call>\s*")
_GLM_NAME = re.compile(r"[^\s<{]+")
_GLM_ARGUMENT = re.compile(
    r"\s*<arg_key>([^<\n]+)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>))",
    re.S,
)
_MISTRAL_NAME = re.compile(r"([^\s\[]+)(?:\[CALL_ID\](\w+))?\[ARGS\]\s*")
_RECIPIENT = re.compile(r"(?:functions\.)?(\S+) <\|message\|>\s*")
_OLMO_NAME = re.compile(r"\s*([\w.-]+)\(\s*")
_OLMO_KEY = re.compile(r"\s*([\w-]+)\s*=")
_OLMO_END = re.compile(r"\s*</function_calls>\s*")
_TEXT_OR_MARK = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|["'()\[\]{},]""", re.S)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class CallFormat(NamedTuple):
    """`opening` is a pattern. `read` takes the text, and the place where that ends.

    `read` raises ValueError or KeyError if the call is malformed.
    """

    opening: str
    read: Callable[[str, int, Parameters], Read]


def _hermes(text: str, start: int, tools: Parameters) -> Read:
    """<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>"""
    written, end = STRICT_JSON.raw_decode(text, start)
    return [_typed(read_call(written), tools)], _matched(_CLOSING, text, end).end()


def _llama3(text: str, start: int, tools: Parameters) -> Read:
    """{"name": "f", "parameters": {"x": 1}}, and then the turn ends."""
    written, end = STRICT_JSON.raw_decode(text, start)
    call, inner = read_call(written), written.get("function")
    if text[end:].strip() or not {*written, *(inner or ())} & set(ARGUMENTS):
        raise ValueError("This is JSON in an answer.")
    return [_typed(call, tools)], len(text)


def _qwen_xml(text: str, start: int, tools: Parameters) -> Read:
    """<tool_call><function=f><parameter=x>1</parameter></function></tool_call>"""
    function = _matched(_FUNCTION, text, start)
    name, end, arguments = function[1], function.end(), {}
    declared = tools.get(name, {})
    while parameter := _PARAMETER.match(text, end):
        key, value = parameter.groups()
        # A value may speak of such a tag, unless that begins a line or names a parameter.
        has_swallowed = re.search(r"^[ \t]*<parameter=", value, re.M) or any(
            f"<parameter={other}>" in value for other in declared
        )
        if has_swallowed or _FUNCTION_END.search(value) or key in arguments:
            raise ValueError("A parameter is not closed, or stands twice.")
        arguments[key], end = value, parameter.end()
    call = read_call({"name": name, "arguments": arguments})
    return [_typed(call, tools, is_all_text=True)], _matched(_FUNCTION_END, text, end).end()


def _glm(text: str, start: int, tools: Parameters) -> Read:
    """<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>"""
    name = _matched(_GLM_NAME, text, start)
    end, arguments = name.end(), {}
    while argument := _GLM_ARGUMENT.match(text, end):
        key, value = argument.groups()
        if "<arg_key>" in value or key in arguments:
            raise ValueError("An argument is not closed, or stands twice.")
        arguments[key], end = value, argument.end()
    call = read_call({"name": name[0], "arguments": arguments})
    return [_typed(call, tools, is_all_text=True)], _matched(_CLOSING, text, end).end()


def _mistral(text: str, start: int, tools: Parameters) -> Read:
    """[TOOL_CALLS]f[ARGS]{"x": 1}, or in older models [TOOL_CALLS][{"name": "f", ...}]"""
    named = _MISTRAL_NAME.match(text, start)
    written, end = STRICT_JSON.raw_decode(text, named.end() if named else start)
    if named:
        written = [{"name": named[1], "id": named[2], "arguments": written}]
    if not (isinstance(written, list) and written):
        raise ValueError("This is no list of calls.")
    return [_typed(read_call(call), tools) for call in written], end


def _harmony(text: str, start: int, tools: Parameters) -> Read:
    """<|start|>functions.f <|message|>{"x": 1}, as `dialects` respells it. Then the turn ends."""
    recipient = _matched(_RECIPIENT, text, start)
    arguments = STRICT_JSON.decode(text[recipient.end() :])
    return [_typed(read_call({"name": recipient[1], "arguments": arguments}), tools)], len(text)


def _olmo(text: str, start: int, tools: Parameters) -> Read:
    """<function_calls>f(x=1, y="a")</function_calls>, with a line for each call."""
    calls: list[dict[str, Any]] = []
    while not (calls and (closing := _OLMO_END.match(text, start))):
        name = _matched(_OLMO_NAME, text, start)
        start, arguments = name.end(), {}
        while text[start] != ")":
            key = _matched(_OLMO_KEY, text, start)
            if key[1] in arguments:
                raise ValueError("An argument stands twice.")
            end = _end_of_value(text, key.end())
            arguments[key[1]] = parsed(text[key.end() : end], "An argument")
            start = end + 1 if text[end] == "," else end
        calls.append(_typed(read_call({"name": name[1], "arguments": arguments}), tools))
        start += 1
    return calls, closing.end()


def _end_of_value(text: str, start: int) -> int:
    """Find the first comma or closing parenthesis that is outside all quotes and brackets."""
    depth = 0
    for mark in _TEXT_OR_MARK.finditer(text, start):
        if mark[0] in ("'", '"'):
            break
        if not depth and mark[0] in (",", ")"):
            return mark.start()
        if mark[0] in ("(", "[", "{"):
            depth += 1
        elif mark[0] in (")", "]", "}"):
            depth -= 1
    raise ValueError("A value is not closed.")


FORMATS = {
    "hermes": CallFormat(r"\n?<tool_call>\s*", _hermes),
    "llama3": CallFormat(
        rf'(?=\{{\s*"(?:name|type|id|function|{"|".join(ARGUMENTS)})"\s*:)', _llama3
    ),
    "qwen_xml": CallFormat(r"<tool_call>\s*", _qwen_xml),
    "glm": CallFormat(r"<tool_call>\s*", _glm),
    "mistral": CallFormat(r"\[TOOL_CALLS\]\s*", _mistral),
    "harmony": CallFormat(r"<\|start\|>", _harmony),
    "olmo": CallFormat(r"<function_calls>", _olmo),
}


def as_hermes(call: Mapping[str, Any]) -> str:
    """Write a call for a template that leaves calls to a message's text."""
    return f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"


def _matched(pattern: re.Pattern[str], text: str, start: int) -> re.Match[str]:
    if not (found := pattern.match(text, start)):
        raise ValueError("A tag is missing.")
    return found


def _typed(call: dict[str, Any], tools: Parameters, is_all_text: bool = False) -> dict[str, Any]:
    """Make "4" a number where the schema wants one. In JSON, text stays where it is allowed."""
    arguments, declared = call["function"]["arguments"], tools.get(call["function"]["name"], {})
    for key, value in arguments.items():
        types = _types(declared.get(key))
        if "string" in types:
            types &= {"null"} if is_all_text else set()
        if isinstance(value, str) and types:
            arguments[key] = _cast(value, types)
    return call


def _types(schema: Any) -> set[str]:
    if not isinstance(schema, Mapping):
        return set()
    declared = schema.get("type") or []
    types = {declared} if isinstance(declared, str) else set(map(str, declared))
    if schema.get("nullable"):
        types.add("null")
    return types.union(*map(_types, [*schema.get("anyOf", ()), *schema.get("oneOf", ())]))


def _cast(text: str, types: set[str]) -> Any:
    """Give the value that a text writes, if that is of one of these types. Else the text stays."""
    with suppress(ValueError, KeyError, RecursionError):
        value = STRICT_JSON.decode(_PYTHON_WORDS.get(text.strip(), text))
        json.dumps(value, allow_nan=False)
        kinds = {int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
        if kinds.get(type(value), "null" if value is None else "") in types:
            return value
        if "integer" in types and type(value) in (int, float) and value == int(value):
            return int(value)
        if "boolean" in types and value in (0, 1):
            return bool(value)
    return text
