"""What some families spell in their own way: thinking, and the ids of calls.

gpt-oss's format, Harmony, makes a turn a row of messages, each with a header. The rest of the
package knows only `<think>`, so a turn is respelled before it is read:

    <|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Rain.
    <think>Hm.</think>Rain.
"""

import re
from collections import deque
from collections.abc import Collection
from typing import Any

from grpojax.chat.control import SHIELD, THINKING_TAGS
from grpojax.types import Messages

HARMONY = "<|channel|>"
"""A tokenizer that has this token speaks Harmony."""
HARMONY_ENDS = "<|return|>", "<|call|>"
"""They end a turn. `<|end|>` ends only a message, and the model writes on."""
_MESSAGE = re.compile(
    r"""(?: <\|start\|>assistant | \A )
        (?P<header> (?: (?!<\|start\|>) . ){0,400}? ) <\|message\|>
        (?P<body> .*? ) (?: (?P<end> <\|end\|> ) | (?=<\|start\|>) | \Z )""",
    re.VERBOSE | re.S,
)
_OTHER_TAGS = {
    "[THINK]": (r"\[THINK\]", "[/THINK]"),  # Mistral
    "<|channel>": (r"<\|channel>(?:thought\n)?", "<channel|>"),  # Gemma 4
}
RESPELLED = HARMONY, *_OTHER_TAGS
"""The tokens that show that a model marks its thinking otherwise."""
_NEEDS_IDS = re.compile(r"id\W*\|\s*length\s*(?:!=|<)\s*9")
_ID = re.compile(r"[A-Za-z0-9]{9}")


def with_think_tags(text: str, tokens: Collection[str]) -> str:
    """Respell a shielded text, for a tokenizer with these control tokens."""
    if HARMONY in tokens:
        return _MESSAGE.sub(_respelled, text)
    for opening, closing in (_OTHER_TAGS[token] for token in _OTHER_TAGS if token in tokens):
        text = re.sub(opening, "<think>", _without_tags(text)).replace(closing, "</think>")
    return text


def _respelled(message: re.Match[str]) -> str:
    """As in the template, all that is neither a call nor the final answer is thinking."""
    header, body = message["header"], message["body"]
    if recipient := re.search(r"\bto=([^\s<]+)", header):
        return f"<|start|>{recipient[1]} <|message|>{body}"
    if re.search(r"<\|channel\|>\s*final", header):
        return body
    return f"<think>{_without_tags(body)}{'</think>' if message['end'] else ''}"


def _without_tags(text: str) -> str:
    """These models' `</think>` is mere text, and closes nothing."""
    for tag in THINKING_TAGS:
        text = text.replace(tag, SHIELD.join(tag))
    return text


def as_the_template_wants(messages: Messages, source: str) -> Messages:
    """Give messages the fields that a template with this source reads."""
    if HARMONY in source:
        return list(map(_with_thinking_field, messages))
    return _with_call_ids(messages) if _NEEDS_IDS.search(source) else messages


def _with_thinking_field(message: dict[str, Any]) -> dict[str, Any]:
    """Harmony's template takes the text beside a call for thinking too, and refuses both."""
    if not (thinking := message.get("reasoning_content")):
        return message
    if "tool_calls" in message and message["content"]:
        return message | {"thinking": f"{thinking}\n\n{message['content']}", "content": ""}
    return message | {"thinking": thinking}


def _with_call_ids(messages: Messages) -> Messages:
    """Mistral's older templates refuse a call or a result without an id of nine characters.

    A call that has none gets one. A result takes that of the call that it names, or of the next.
    """
    fitted, count = [], 0
    waiting: deque[str] = deque()
    renamed: dict[str, str] = {}
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            given, count = str(call.get("id")), count + 1
            renamed[given] = given if _ID.fullmatch(given) else f"call{count:05}"
            calls.append({**call, "id": renamed[given]})
        if calls:
            message, waiting = message | {"tool_calls": calls}, deque(c["id"] for c in calls)
        elif message["role"] == "tool" and waiting:
            named = renamed.get(message.get("tool_call_id", ""))
            message = message | {"tool_call_id": named or waiting[0]}
            waiting.popleft()
        fitted.append(message)
    return fitted
