"""The ways in which models write tool calls, as response templates for transformers' parser."""

import re
from collections.abc import Iterable
from typing import Any

_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def response_template(calls: str | None, header: str, closings: Iterable[str]) -> dict[str, Any]:
    """Describe a turn that follows `header`, and ends in one of the `closings` or with its text.

    Thinking is a field of its own, so that a call inside it is no call.
    """
    closing = "|".join(map(re.escape, closings)) or r"(?!)"
    fields: dict[str, Any] = {
        "reasoning_content": {"open": "<think>", "close_pattern": r"</think>\s*"},
        "content": {
            "close_pattern": closing,
            "content_args": {"strip": calls not in ("hermes", None)},
        },
    }
    if calls:
        fields["tool_calls"] = {"repeats": True, **_calls(closing)[calls]}
    return {"defaults": {"role": "assistant"}, "start_anchor": header, "fields": fields}


def _calls(closing: str) -> dict[str, dict[str, Any]]:
    return {
        # <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>
        "hermes": {
            "open_pattern": r"\n?<tool_call>",
            "close_pattern": r"</tool_call>\s*",
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        # {"name": "f", "parameters": {"x": 1}}, and then the turn ends.
        "llama3": {
            "open_pattern": r'\{\s*"name"\s*:\s*"(?P<name>[^"]+)"\s*,\s*"parameters"\s*:',
            "close_pattern": rf"\}}\s*(?:{closing})",
            "content": "json",
            "transform": _NAMED,
        },
        # <tool_call><function=f><parameter=x>1</parameter></function></tool_call>
        "qwen_xml": {
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
            "close_pattern": r"</tool_call>\s*",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
            },
            "transform": _NAMED,
        },
    }
