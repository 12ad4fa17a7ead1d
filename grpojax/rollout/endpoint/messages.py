"""Anthropic's Messages."""

import json
import re
from collections.abc import Iterator

from grpojax.chat.asking import Ask, ContextFull, Reply
from grpojax.chat.messages import text_of
from grpojax.rollout.endpoint import query
from grpojax.rollout.endpoint.query import Failure, Json, Objects, Query, event, only, take

# Claude Code's differs in every request, so that no history would extend an earlier one.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_ERRORS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
}
_BLOCKS = {
    "text": ["text"],
    "thinking": ["thinking"],
    "tool_use": ["id", "name", "input"],
    "image": ["source"],
}


class Message(Query):
    """A request to `/messages`. As at Anthropic, only one that asks for thinking is shown any."""

    def read(self) -> Ask:
        body = self.body
        blocks = take(body, "system", Objects | str, [])
        blocks = [blocks] if isinstance(blocks, str) else blocks
        texts = (_BILLING_LINE.sub("", text_of(block, "`system`")) for block in blocks)
        messages = [{"role": "system", "content": text} for text in texts if text]
        messages += map(_message, take(body, "messages", Objects))
        form = take(take(body, "output_config", Json, {}), "format", Json, None)
        choice = take(body, "tool_choice", Json, {"type": "auto"})
        kind, name = take(choice, "type", str), take(choice, "name", str, None)
        thinking = take(take(body, "thinking", Json, {}), "type", str, None)
        self._thinks = thinking and thinking != "disabled"
        return Ask(
            messages=query.instructed(messages, form or take(body, "output_format", Json, {})),
            tools=query.shown_tools(take(body, "tools", Objects, []), kind, name),
            max_tokens=query.token_limit(body, "max_tokens"),
            stop=take(body, "stop_sequences", query.Stops, []),
            template_args=query.template_args(body, self._thinks),
        )

    def answer(self, reply: Reply) -> Json:
        message = reply.message
        calls = message.get("tool_calls", ())
        blocks: list[Json] = []
        if self._thinks and (thinking := message.get("reasoning_content")):
            blocks.append({"type": "thinking", "thinking": thinking, "signature": reply.id})
        if message.get("content") or not calls:
            blocks.append({"type": "text", "text": message.get("content", "")})
        for call in calls:
            use = {"name": call["function"]["name"], "input": call["function"]["arguments"]}
            blocks.append({"type": "tool_use", "id": call["id"], **use})
        reason = "tool_use" if calls else "stop_sequence" if reply.stop_string else "end_turn"
        return {
            "id": f"msg_{reply.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": blocks,
            "stop_reason": "max_tokens" if reply.finish_reason == "length" else reason,
            "stop_sequence": reply.stop_string,
            "usage": {
                "input_tokens": reply.prompt_tokens,
                "output_tokens": reply.completion_tokens,
            },
        }

    def events(self, answer: Json) -> Iterator[str]:
        ending = {name: answer[name] for name in ("stop_reason", "stop_sequence")}
        nothing_yet = {"content": [], "usage": answer["usage"] | {"output_tokens": 0}}
        yield event("message_start", message=answer | dict.fromkeys(ending) | nothing_yet)
        for index, block in enumerate(answer["content"]):
            if block["type"] == "tool_use":
                empty: Json = {"input": {}}
                deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
            else:
                empty = dict.fromkeys(only(block, "text", "thinking", "signature"), "")
                deltas = [{"type": f"{name}_delta", name: block[name]} for name in empty]
            yield event("content_block_start", index=index, content_block=block | empty)
            for delta in deltas:
                yield event("content_block_delta", index=index, delta=delta)
            yield event("content_block_stop", index=index)
        yield event("message_delta", delta=ending, usage=answer["usage"])
        yield event("message_stop")

    @staticmethod
    def error(failure: Failure) -> Json:
        kind = _ERRORS.get(failure.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": failure.message}}

    @staticmethod
    def refusal(problem: ValueError) -> Failure:
        if isinstance(problem, ContextFull):
            sizes = f"{problem.tokens} tokens > {problem.limit} maximum"
            return Failure(400, f"prompt is too long: {sizes}")
        return Query.refusal(problem)


def _message(sent: Json) -> Json:
    content = take(sent, "content", Objects | str)
    if isinstance(content, list):
        content = [_block(one) for one in content if one.get("type") != "redacted_thinking"]
    return {"role": take(sent, "role", str), "content": content}


def _block(sent: Json) -> Json:
    kind = take(sent, "type", str)
    if kind == "tool_result":
        content = take(sent, "content", Objects | str, "")
        parts = content if isinstance(content, str) else list(map(_block, content))
        return only(sent, "type", "tool_use_id") | {"content": parts}
    return only(sent, "type", *_BLOCKS.get(kind, ()))
