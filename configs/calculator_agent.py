"""An agent with a calculator, on the `openai` package. It would run against any such server."""

import json
from typing import Any

import openai

from .calculator import calculate

_EXPRESSION = {"type": "string", "description": "Numbers, + - * / and brackets."}
_CALCULATE: Any = {
    "type": "function",
    "function": {
        "name": "calculate",
        "description": "Do arithmetic.",
        "parameters": {
            "type": "object",
            "properties": {"expression": _EXPRESSION},
            "required": ["expression"],
        },
    },
}


async def agent(client: Any, row: dict[str, Any], system: str = "") -> None:
    """Ask the row's question, and answer the model's calls until it makes none."""
    messages: list[Any] = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": row.get("question") or row["prompt"]})
    async with openai.AsyncOpenAI(base_url=client.base_url, api_key=client.api_key) as api:
        while True:
            reply = await api.chat.completions.create(
                model="policy", messages=messages, tools=[_CALCULATE]
            )
            message = reply.choices[0].message
            if not message.tool_calls:
                return
            messages.append(message)
            for call in message.tool_calls:
                messages.append({"role": "tool", "tool_call_id": call.id, "content": _result(call)})


def _result(call: Any) -> str:
    """A bad call is the model's fault, so it is told. Raising would drop the episode instead."""
    try:
        return calculate(json.loads(call.function.arguments)["expression"])
    except Exception as error:
        return f"Error: {error}"
