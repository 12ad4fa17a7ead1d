"""The server: keys, limits, and keeping a client's connection while its turn is sampled."""

import asyncio
import json
import logging
import os
import re
import secrets
import socket
import urllib.request
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.http import HttpProcessingError
from pydantic_core import from_json
from yarl import URL

from grpojax.chat.asking import Answerer, Ask, Reply
from grpojax.errors import Refusal
from grpojax.rollout.endpoint.chat_completions import ChatCompletion
from grpojax.rollout.endpoint.messages import Message
from grpojax.rollout.endpoint.query import Failure, Json, Query
from grpojax.rollout.endpoint.responses import Response
from grpojax.runtime.masking import describe
from grpojax.runtime.open_files import allow_many_open_files
from grpojax.types import Messages

MAX_BODY_BYTES = 32 * 2**20
KEEP_ALIVE_SECONDS = 10.0
_CONNECTIONS = 2**16
_TURNS = {"chat/completions": ChatCompletion, "responses": Response, "messages": Message}
_COUNTS = {"responses/input_tokens": Response, "messages/count_tokens": Message}
_APIS: dict[str, type[Query]] = {**_TURNS, **_COUNTS}
log = logging.getLogger(__name__)
_SILENT = logging.Logger("aiohttp", logging.CRITICAL)  # It quotes broken headers, keys and all.


@dataclass(frozen=True)
class Access:
    """What a client needs for one episode. The URL serves OpenAI's clients and Anthropic's."""

    base_url: str
    api_key: str = field(repr=False)


class _Session:
    """What one key opens."""

    def __init__(self, speaker: Answerer) -> None:
        self.speaker = speaker
        self.stored: dict[str, Messages] = {}
        self.undelivered: deque[tuple[Ask, asyncio.Future[Reply]]] = deque(maxlen=256)

    def turn(self, ask: Ask) -> asyncio.Future[Reply]:
        """Begin a turn, unless a client asked for the same and left without it: this is its retry.

        Equal requests whose clients all still wait get a turn each, as a vote among samples needs.
        """
        for asked, turn in self.undelivered:
            if asked == ask:
                self.undelivered.remove((asked, turn))
                return turn
        return self.speaker.ask(ask)


class Endpoint:
    """Serves the episodes that are `opened`. Use it only on the loop on which it was started."""

    def __init__(self, host: str = "127.0.0.1", port: int = 0) -> None:
        self._host, self._port = host, port
        self._sessions: dict[str, _Session] = {}
        self._url = ""
        application = web.Application(client_max_size=MAX_BODY_BYTES)
        application.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(
            application,
            handler_cancellation=True,
            shutdown_timeout=0.1,
            access_log=None,
            logger=_SILENT,
        )

    async def start(self) -> None:
        """Listen, and make this process and its children able to connect."""
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, self._host, self._port, backlog=_CONNECTIONS).start()
        except (OSError, OverflowError, UnicodeError) as problem:
            raise Refusal(f"Cannot listen on {self._host}, port {self._port}: {problem}") from None
        host, port, *_ = self._runner.addresses[0]
        host = socket.gethostname() if host in ("0.0.0.0", "::") else host
        self._url = str(URL.build(scheme="http", host=host, port=port, path="/v1"))
        _exempt_from_proxies(host)
        allow_many_open_files()

    async def close(self) -> None:
        """Stop listening, and drop every connection."""
        await self._runner.cleanup()

    @contextmanager
    def opened(self, speaker: Answerer) -> Iterator[Access]:
        """Let whoever has a new key speak to `speaker`, until the block is left."""
        key = f"sk-{secrets.token_hex(24)}"
        self._sessions[key] = _Session(speaker)
        try:
            yield Access(self._url, key)
        finally:
            del self._sessions[key]

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        # Anthropic's clients add a `/v1` of their own to the URL, and OpenAI's add none.
        path = re.sub(r"\A(v1/)*", "", request.match_info["path"]).rstrip("/")
        api = _APIS.get(path, Message if "anthropic-version" in request.headers else Query)
        try:
            return await self._serve(request, path, api)
        except Failure as refused:
            failure = refused
        except ValueError as problem:
            failure = api.refusal(problem)
        except Exception as error:
            failure = Failure(500, describe(error))
            log.error("The endpoint could not answer a request: %s", failure.message)
        return web.json_response(api.error(failure), status=failure.status)

    async def _serve(self, request: web.Request, path: str, api: type[Query]) -> web.StreamResponse:
        self._session(request)
        if request.method == "GET" and path.partition("/")[0] == "models":
            return web.json_response(_models(path.partition("/")[2]))
        if path not in _APIS:
            raise Failure(404, f"There is no {path!r:.60}. There are models, {', '.join(_APIS)}.")
        if request.method != "POST":
            raise Failure(405, f"Use POST for {path}.")
        body = await _read(request)
        session = self._session(request)  # The episode may have ended meanwhile.
        query = api(body, session.stored)
        if path in _COUNTS:
            count = session.speaker.count(query.ask)
            return web.json_response({"object": "response.input_tokens", "input_tokens": count})
        turn = session.turn(query.ask)
        try:
            return await _deliver(request, query, turn)
        except (asyncio.CancelledError, ConnectionError):
            session.undelivered.append((query.ask, turn))
            raise asyncio.CancelledError from None

    def _session(self, request: web.Request) -> _Session:
        """Either header will do. Anthropic's client also sends any token in its environment."""
        bearer = request.headers.get("Authorization", "").rpartition(" ")[2]
        for key in (bearer, request.headers.get("x-api-key")):
            if key in self._sessions:
                return self._sessions[key]
        raise _no_episode()


def _models(name: str) -> Json:
    """Describe the model of any name, or list ours, with the fields of both APIs."""
    name, is_list = name or "grpojax", not name
    model = {"id": name, "object": "model", "created": 0, "owned_by": "grpojax"}
    model |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    page = {"object": "list", "has_more": False, "first_id": name, "last_id": name}
    return page | {"data": [model]} if is_list else model


def _no_episode() -> Failure:
    return Failure(401, "The API key is wrong, or its episode has ended.", "invalid_api_key")


async def _read(request: web.Request) -> Json:
    too_large = Failure(413, f"A request may have at most {MAX_BODY_BYTES // 2**20} MiB.")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    try:
        # Unlike Python's, this parser refuses lone surrogates, and nesting past 200 levels.
        body = from_json(await request.read(), allow_inf_nan=False)
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except (ValueError, web.RequestPayloadError, HttpProcessingError) as problem:
        raise Failure(400, f"The body is not JSON: {problem}") from None
    if not isinstance(body, dict):
        raise Failure(400, "The body must be a JSON object.")
    return body


async def _deliver(
    request: web.Request, query: Query, turn: asyncio.Future[Reply]
) -> web.StreamResponse:
    """Send the turn once it is whole. Until then send what clients skip, or they would time out.

    That is white space before JSON, or a comment before events. It commits us to the status 200,
    so a later failure can only break the connection. The client's retry then learns the cause.
    """
    response = web.StreamResponse()
    response.content_type = "text/event-stream" if query.streams else "application/json"
    while not (await asyncio.wait([turn], timeout=KEEP_ALIVE_SECONDS))[0]:
        await response.prepare(request)
        await response.write(b": waiting\n\n" if query.streams else b"\n")
    if response.prepared and (turn.cancelled() or turn.exception()):
        raise ConnectionAbortedError
    if turn.cancelled():
        raise _no_episode()
    answer = query.answer(turn.result())
    text = "".join(query.events(answer)) if query.streams else json.dumps(answer)
    if not response.prepared:
        response = web.Response(text=text, content_type=response.content_type)
        await response.prepare(request)
        await response.write_eof()
    else:
        await response.write_eof(text.encode())
    return response


def _exempt_from_proxies(host: str) -> None:
    """HTTP clients send even what is meant for this machine, key and all, to an `HTTP_PROXY`."""
    proxies = urllib.request.getproxies_environment()
    exempt = [one for one in proxies.get("no", "").split(",") if one]
    if proxies.keys() & {"http", "all"} and not {host, "*"} & set(exempt):
        os.environ["NO_PROXY"] = os.environ["no_proxy"] = ",".join([*exempt, host])
