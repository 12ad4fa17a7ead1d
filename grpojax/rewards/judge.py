"""The built-in `judge`: a model behind an OpenAI-compatible URL grades by the user's rubric.

The official client does the retrying, with the waits that the service asks for. A completion that
gets no verdict has no reward at all, and is left out of its group.
"""

import asyncio
import importlib.util
import logging
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from grpojax.chat.media import refuse_images
from grpojax.config.sections import Count, Natural, Positive, RewardConfig, Section
from grpojax.errors import Refusal, RunFailure
from grpojax.rewards import verdicts
from grpojax.rewards.conventions import Item, Position, Reward
from grpojax.rewards.output import RewardOutput, Verdict
from grpojax.runtime import masking
from grpojax.runtime.awaiting import begun
from grpojax.runtime.plain_data import digest
from grpojax.types import Messages, Row, as_messages, conversation

ABOUT_THE_SERVER = "url", "key_variable", "concurrency", "retries", "request_seconds", "request"
"""The args that may change when a run resumes."""
_USUAL_KEY = "OPENAI_API_KEY"
_HOPELESS = 401, 403, 404, "insufficient_quota"
"""The statuses and the error code after which no later request would do better."""
_FINISHED = "stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete"
"""What servers give as the `finish_reason` of a reply that the model itself ended."""
_REMINDERS = 2
_FAILURES_IN_A_ROW, _PROMPTS_IN_A_ROW = 32, 8
log = logging.getLogger(__name__)


class JudgeArgs(Section):
    """The judge's `args`. `request` has further fields for each request; null drops one."""

    url: str
    model: Annotated[str, Field(min_length=1)]
    rubric: Annotated[str, Field(pattern=r"\S")]
    top_score: Positive = 10
    request: dict[str, Any] = Field({})
    key_variable: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")] | None = None
    concurrency: Count = 32
    retries: Natural = 5
    request_seconds: Positive = 120

    @field_validator("url")
    @classmethod
    def _is_plain(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("it must begin with http:// or https://, and usually ends in /v1")
        if "@" in parts.netloc or parts.query:
            raise ValueError("it is stored with the run, so it may hold no password and no query")
        return url

    @field_validator("request")
    @classmethod
    def _leaves_ours(cls, request: dict[str, Any]) -> dict[str, Any]:
        if taken := [
            name for name in ("model", "messages", "stream", "api_key") if name in request
        ]:
            raise ValueError(f"it may not set {taken[0]}")
        return request

    @property
    def is_openais(self) -> bool:
        """Whether the environment's `OPENAI_*` variables are meant for this URL."""
        parts = urlsplit(self.url)
        if parts.scheme == "https" and f".{parts.hostname}".endswith(".api.openai.com"):
            return True
        return self.url.rstrip("/") == os.environ.get("OPENAI_BASE_URL", "").strip().rstrip("/")


class _Question(NamedTuple):
    """A request, and where the row that it is about stands."""

    messages: Messages
    origin: str


class Judge(Reward):
    """Asks once for each distinct conversation in a batch, so that equal ones score the same."""

    is_needed = True

    def __init__(self, config: RewardConfig, system_prompt: str | None) -> None:
        super().__init__(config, lambda: None)
        self.is_async, self._system_prompt = True, system_prompt
        self._usual_fields = {"temperature": 0}
        self._asking: Future[dict[str, Verdict]] | None = None
        self._settings = self.read_args(
            JudgeArgs,
            "The judge needs url, model and rubric. Its key comes from the environment variable "
            f"that key_variable names, or for OpenAI from {_USUAL_KEY}.",
        )

    @property
    def counts(self) -> list[str]:
        """It counts the completions that got no verdict."""
        return ["failures"]

    def check(self, rows: Sequence[Row], has_instances: bool = False) -> None:
        """Refuse a host that lacks the client, or the key that was named. Nothing is sent."""
        for row in rows:
            refuse_images(f"the reward {self.name}", row)
        if not importlib.util.find_spec("openai"):
            raise Refusal(f"rewards: {self.name} needs OpenAI's client. Install the `judge` extra.")
        if self._settings.key_variable and not self._key:
            raise Refusal(f"rewards: {self.name}: the variable in args.key_variable is not set.")
        if not (self._key.isascii() and self._key.isprintable()):
            raise Refusal(f"rewards: {self.name}: the key has characters that cannot be sent.")

    def __call__(self, items: Sequence[Item], position: Position) -> RewardOutput:
        """Give each completion's share of the top score, with the judge's words as an extra."""
        masking.remember(self._key)  # A server may repeat it.
        for row, episode in items:
            refuse_images(f"the reward {self.name}", row, episode)
        questions = [
            self._question(*conversation(row, one, self._system_prompt), row.answer, row.origin)
            for row, one in items
        ]
        keys = [digest(question.messages) for question in questions]
        distinct = dict(zip(keys, questions, strict=True))
        self._asking = begun(self._ask_all(distinct, len(items)), "the judge")
        found = list(map(self._asking.result().__getitem__, keys))
        failed = [
            (q.origin, v.text) for q, v in zip(questions, found, strict=True) if v.score is None
        ]
        if failed:
            counts = self.name, len(failed), len(found)
            log.warning("%s: %d of %d completions have no verdict. %s: %.300s", *counts, *failed[0])
        return RewardOutput.of_verdicts(self.name, found)

    def close(self) -> None:
        """Send no more requests."""
        if self._asking:
            self._asking.cancel()

    @property
    def _key(self) -> str:
        settings = self._settings
        variable = settings.key_variable or (_USUAL_KEY if settings.is_openais else None)
        return os.environ.get(variable, "").strip() if variable else ""

    def _question(
        self, asked: Messages, answered: Messages, answer: str | None, origin: str
    ) -> _Question:
        rubric = self._settings.rubric, self._settings.top_score
        return _Question(verdicts.question(*rubric, asked, answered, answer), origin)

    async def _ask_all(
        self, questions: Mapping[str, _Question], completions: int
    ) -> dict[str, Verdict]:
        from openai import AsyncOpenAI

        settings, waiting = self._settings, iter(questions.items())
        found: dict[str, Verdict] = {}
        streak: list[str] = []

        async def keep_asking() -> None:
            for key, question in waiting:
                found[key] = verdict = await self._ask(client, question.messages)
                if verdict.score is not None:
                    streak.clear()
                    continue
                streak.append(question.origin)
                if len(streak) == len(questions):
                    how_often = f"on any of {completions} completions"
                elif len(streak) % _FAILURES_IN_A_ROW == 0:
                    how_often = f"{len(streak)} times in a row"
                else:
                    continue
                await self._stop_if_broken(client, list(streak), how_often, verdict.text)

        async with AsyncOpenAI(
            base_url=settings.url,
            api_key=self._key or "none",  # A local server may ask for none, but the client does.
            default_headers=None if settings.is_openais else _only_this_key(self._key or "none"),
            max_retries=settings.retries,
            timeout=settings.request_seconds,
        ) as client:
            try:
                async with asyncio.TaskGroup() as askers:
                    for _ in range(settings.concurrency):
                        askers.create_task(keep_asking())
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
        return found

    async def _stop_if_broken(
        self, client: Any, origins: Sequence[str], how_often: str, reason: str
    ) -> None:
        """Tell a broken judge from a few rows that it will not grade, by a harmless question.

        Such rows come up again on every resume, so stopping at them would end the run for good.
        """
        harmless = self._question(
            as_messages("What is 1 + 1?"), as_messages("2", "assistant"), None, ""
        )
        is_general = len(set(origins)) >= _PROMPTS_IN_A_ROW
        if is_general or (await self._ask(client, harmless.messages)).score is None:
            what = f"gave no verdict {how_often}, last on {origins[-1]}"
            raise self._failure(what, reason)

    async def _ask(self, client: Any, messages: Messages) -> Verdict:
        from openai import APIError

        settings = self._settings
        for _ in range(1 + _REMINDERS):
            try:
                choice = (await self._completion(client, messages)).choices[0]
                reply = masking.masked(verdicts.said(choice.message.content))
                ending = (choice.finish_reason or "stop").lower()
            except APIError as error:
                reason = masking.masked(f"{type(error).__name__}: {error}")
                if getattr(error, "status_code", None) in _HOPELESS or error.code in _HOPELESS:
                    remedy = "" if self._key else ", and was sent no key (see args.key_variable)"
                    raise self._failure(f"was turned away{remedy}", reason) from None
                return Verdict(None, reason[:1000])
            except (ValueError, TypeError, AttributeError, LookupError):
                verdict = Verdict(None, "The server's answer is not a chat completion.")
                continue
            if choice.message.refusal or ending == "content_filter":
                words = masking.masked(str(choice.message.refusal or "by its content filter"))
                return Verdict(None, f"The judge refused: {words}")
            if ending not in _FINISHED:  # A score so far may be one that it only tried out.
                remedy = (
                    " Raise max_completion_tokens in args.request." if ending == "length" else ""
                )
                return Verdict(
                    None, f"The judge was cut off ({ending}).{remedy} It wrote {reply!r}"
                )
            if (score := verdicts.read_score(reply, settings.top_score)) is not None:
                return Verdict(score, reply)
            verdict = Verdict(None, f"No score from 0 to {settings.top_score:g} in {reply!r}")
            messages = [*messages, *verdicts.reminder(reply, settings.top_score)]
        return verdict

    async def _completion(self, client: Any, messages: Messages) -> Any:
        """Ask once. Reasoning models refuse any temperature, so after that ours is left out."""
        from openai import BadRequestError

        settings, usual = self._settings, self._usual_fields
        fields = {k: v for k, v in (usual | settings.request).items() if v is not None}
        try:
            return await client.chat.completions.create(
                model=settings.model, messages=messages, extra_body=fields
            )
        except BadRequestError as error:
            if error.param not in usual or error.param in settings.request:
                raise
        self._usual_fields = {}
        return await self._completion(client, messages)

    def _failure(self, what: str, reason: str) -> RunFailure:
        return RunFailure(f"The reward {self.name} at {self._settings.url} {what}. {reason:.500}")


def _only_this_key(key: str) -> dict[str, Any]:
    """Give headers that undo those which the client takes from the `OPENAI_*` variables."""
    from openai import Omit

    lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
    names = ["OpenAI-Organization", "OpenAI-Project", *(x.partition(":")[0].strip() for x in lines)]
    omitted = {name: Omit() for name in names if name.lower() not in ("", "authorization")}
    return {**omitted, "Authorization": f"Bearer {key}"}
