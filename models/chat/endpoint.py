"""A model behind an OpenAI-compatible endpoint.

This module does its own retries. Those of the `openai` client repeat a call after an exhausted quota, and
cannot be cancelled once another call has found the server down.
"""

import json
import logging
import os
import random
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from queue import SimpleQueue
from typing import Any

import openai
from pydantic import BaseModel, Field, JsonValue, ValidationError

from lineal.methods.errors import InputError, Outage
from lineal.methods.hashing import content_hash
from lineal.models.chat.faults import Fault, read_error_body, read_fault, reason_for_refusal
from lineal.models.chat.replies import UNPARSED, Reply, Request, ToolRequest, read_reply
from lineal.recipes.chat import ChatSettings

log = logging.getLogger(__name__)

PROBE = Request.of("Reply with the word OK.", seed=0)
"""A request that no server refuses for its content."""
LONGEST_BACKOFF = 60.0
LONGEST_RETRY_AFTER = 600.0
LONGEST_CAUSE = 400
SHORTEST_KEY = 16
_GAVE_UP = ("error", "abort", "insufficient_system_resource")
"""The finish reasons with which OpenRouter, vLLM and DeepSeek return a reply that they broke off."""


class _Part(BaseModel):
    text: str = ""


class _Function(BaseModel):
    name: str | None = None
    arguments: JsonValue = None


class _Call(BaseModel):
    id: str | None = None
    function: _Function = _Function()

    def in_standard_form(self) -> dict[str, Any]:
        """Some servers send the arguments as an object, and not as its JSON text."""
        arguments = self.function.arguments
        text = arguments if isinstance(arguments, str) else json.dumps(arguments or {})
        function = {"name": self.function.name or "", "arguments": text}
        return {"id": self.id or "", "type": "function", "function": function}


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = Field(None, gt=-(2**31), lt=2**31)
    completion_tokens: int | None = Field(None, gt=-(2**31), lt=2**31)


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


class _Failure(BaseModel):
    """The error fields of a response, or of one of its choices."""

    error: object = None
    choices: list["_Failure"] | None = None


class _Client(openai.OpenAI):
    """Sends only these headers, not those of OPENAI_CUSTOM_HEADERS, OPENAI_ORG_ID or OPENAI_PROJECT_ID."""

    named_headers: dict[str, str]

    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        return {
            "Accept": "application/json",
            "Content-Type": "application/json",
            "User-Agent": self.user_agent,
            "Authorization": f"Bearer {self.api_key}",
            **self.named_headers,
        }


def _with_tools(request: Request, tools: Sequence[Mapping[str, Any]] = ()) -> ToolRequest:
    messages = [{"role": role, "content": text} for role, text in request.messages]
    return ToolRequest(messages, request.seed, tools, request.schema)


def _response_format(schema: str) -> dict[str, Any]:
    described = {"name": "reply", "strict": True, "schema": json.loads(schema)}
    return {"type": "json_schema", "json_schema": described}


class EndpointChat:
    def __init__(self, settings: ChatSettings) -> None:
        self.settings = settings
        self._length_field = "max_tokens"
        self._takes_seed = True
        self._warned_of_schema = False

    @property
    def identity(self) -> str:
        """The address is left out, so that stored replies still count after a server has moved."""
        return content_hash("endpoint", self.settings.model, self.settings.revision, self.settings.sampling)

    def check(self, tools: Sequence[Mapping[str, Any]] = ()) -> None:
        """Makes one short call with the real settings."""
        request = _with_tools(PROBE, tools)
        result = self._send_with_retries(request, threading.Event(), min(self.settings.retries, 2))
        if isinstance(result, Fault):
            raise InputError(self._describe(result))

    def ask(self, request: ToolRequest, stop: threading.Event) -> Reply:
        """Makes one call of a conversation, from any thread. `stop` ends its retries.

        Only a refusal for length or content is a reply. Any other may be our fault, so it raises `Outage`.
        """
        result = self._answer(request, stop)
        if isinstance(result, Reply):
            return result
        if result.kind == "refused" and (reason := reason_for_refusal(result.cause)):
            return Reply(finish_reason=reason, rejection="refused", detail=result.cause)
        raise Outage(self._describe(result))

    def complete(self, requests: Iterable[Request]) -> Iterator[tuple[int, Reply]]:
        waiting = enumerate(requests)
        finished: SimpleQueue[tuple[int, Reply | Fault | Exception]] = SimpleQueue()
        stop = threading.Event()
        failure: Exception | None = None
        in_flight = 0

        def work(index: int, request: Request) -> None:
            try:
                finished.put((index, self._answer(_with_tools(request), stop)))
            except Exception as error:
                finished.put((index, error))

        try:
            while True:
                # A call starts only once the caller has taken a reply, which bounds what a crash can lose.
                for item in islice(waiting, 0 if failure else self.settings.concurrency - in_flight):
                    threading.Thread(target=work, args=item, daemon=True).start()  # Ctrl-C need not wait.
                    in_flight += 1
                if not in_flight:
                    break
                index, result = finished.get()
                in_flight -= 1
                if isinstance(result, Reply):
                    yield index, result
                elif isinstance(result, Fault) and result.kind == "refused":
                    yield index, Reply(rejection="refused", detail=result.cause)
                elif failure is None:
                    failure = Outage(self._describe(result)) if isinstance(result, Fault) else result
                    stop.set()
        finally:
            stop.set()
        if failure:
            raise failure

    def _answer(self, request: ToolRequest, stop: threading.Event) -> Reply | Fault:
        seeded = self._takes_seed
        result = self._send_with_retries(request, stop, self.settings.retries)
        if isinstance(result, Reply) or not result.may_blame_request or stop.is_set():
            return result
        # One status can mean a fault of this request (too long, flagged) or of the setup (unknown option,
        # bad key), and servers word these in many ways. If a harmless probe passes, it was the request.
        probe = self._send_with_retries(_with_tools(PROBE, request.tools), stop, self.settings.retries)
        if isinstance(probe, Fault):
            return probe
        if seeded and not self._takes_seed:
            return self._answer(request, stop)
        if result.ambiguous:  # An outage may have ended just before the probe.
            result = self._send_with_retries(request, stop, retries=0)
            if isinstance(result, Reply) or not result.may_blame_request:
                return result
        fix = "It takes other requests. If this one is too long, start anew with a lower context_tokens."
        return Fault("refused", result.cause, fix)

    def _send_with_retries(self, request: ToolRequest, stop: threading.Event, retries: int) -> Reply | Fault:
        attempt = 0
        while True:
            result = self._send_with_schema_fallback(request)
            if isinstance(result, Reply):
                return result
            fault = replace(result, cause=" ".join(self._masked(result.cause).split())[:LONGEST_CAUSE])
            if fault.kind == "unparsed":
                return Reply(finish_reason=UNPARSED, rejection="empty", detail=fault.cause)
            if fault.kind != "transient" or attempt == retries:
                return fault
            if fault.retry_after > LONGEST_RETRY_AFTER:
                return replace(fault, fix=f"It asks for a wait of {fault.retry_after:.0f} s.")
            backoff = min(self.settings.backoff * 2**attempt, LONGEST_BACKOFF)
            if stop.wait(max(backoff, fault.retry_after) * random.SystemRandom().uniform(1, 1.25)):
                return fault
            attempt += 1

    def _send_with_schema_fallback(self, request: ToolRequest) -> Reply | Fault:
        """Each request tries its schema, so that one which a server refuses does not affect the others."""
        result = self._send_with_seed_fallback(request)
        if request.schema is None:
            return result
        if isinstance(result, Fault) and result.may_blame_schema:
            result = self._send_with_seed_fallback(request._replace(schema=None))
            if isinstance(result, Reply):
                self._warn_of_schema("refused")
        elif isinstance(result, Reply) and result.text and not result.text.startswith("{"):
            self._warn_of_schema("ignored")
        return result

    def _warn_of_schema(self, verb: str) -> None:
        if not self._warned_of_schema:
            self._warned_of_schema = True
            log.warning(
                "%s %s a JSON schema. Such replies are read as free text, which small models get wrong.",
                self.settings.base_url,
                verb,
            )

    def _send_with_seed_fallback(self, request: ToolRequest) -> Reply | Fault:
        seeded = self._takes_seed
        result = self._send(request, seeded)
        if not seeded or isinstance(result, Reply) or result.kind != "invalid":
            return result
        # Some hosted APIs refuse `seed`, and not all of them name it when they do.
        is_probe = request.messages[-1].get("content") == PROBE.messages[-1].content
        if is_probe or "seed" in result.cause.lower():
            result = self._send(request, seeded=False)
            if isinstance(result, Reply):
                self._takes_seed = False
        return result

    def _send(self, request: ToolRequest, seeded: bool) -> Reply | Fault:
        body = self._body(request, seeded)
        try:
            answer = self._client.post("/chat/completions", body=body, cast_to=object)
            return self._read(self._without_keys(answer))
        except (ValidationError, json.JSONDecodeError, UnicodeDecodeError, RecursionError):
            return Fault("transient", "its answer is not a chat completion", "Check base_url and the server.")
        except openai.APIError as error:
            # OpenAI's reasoning models take only the newer name, and some other servers only the older.
            if "max_tokens" in body and (error.code, error.param) == ("unsupported_parameter", "max_tokens"):
                self._length_field = "max_completion_tokens"
                return self._send(request, seeded)
            return read_fault(error, self.settings)

    def _body(self, request: ToolRequest, seeded: bool) -> dict[str, Any]:
        settings = self.settings
        body = {
            "model": settings.model,
            "messages": request.messages,
            "tools": request.tools or None,
            "response_format": _response_format(request.schema) if request.schema else None,
            "seed": request.seed % 2**31 if seeded else None,  # Some servers take only 32 bits.
            self._length_field: settings.max_tokens,
            "temperature": settings.temperature,
            "reasoning_effort": settings.reasoning_effort,
            **settings.extra_body,
            "chat_template_kwargs": settings.template_options or None,
        }
        return {name: value for name, value in body.items() if value is not None}

    def _read(self, answer: object) -> Reply | Fault:
        failure = _Failure.model_validate(answer)
        for part in (failure, *(failure.choices or ())):
            if part.error:
                return read_error_body(part.error, self.settings)
        completion = _Completion.model_validate(answer)
        choice = completion.choices[0]
        usage = completion.usage or _Usage()
        if choice.finish_reason in _GAVE_UP:
            cause = "the server gave up in mid-reply"
            return Fault("transient", cause, "Check the server.", ambiguous=choice.finish_reason == "error")
        message = choice.message
        content = message.content or ""
        reply = read_reply(
            content if isinstance(content, str) else "".join(part.text for part in content),
            choice.finish_reason,
            usage.prompt_tokens,
            usage.completion_tokens,
            reasoning=message.reasoning or message.reasoning_content or "",
            refusal=self._masked(message.refusal or ""),
            calls=tuple(call.in_standard_form() for call in message.tool_calls or ()),
        )
        field = next((name for name in ("reasoning_content", "reasoning") if getattr(message, name)), None)
        return replace(reply, reasoning_field=field)

    @cached_property
    def _secrets(self) -> dict[str, str]:
        """The value of each environment variable that the recipe names."""
        names = [self.settings.key_variable, *self.settings.header_variables.values()]
        secrets = {name: os.environ.get(name, "").strip() for name in names if name}
        for name, secret in secrets.items():
            if not secret:
                raise InputError(f"{name} is not set. Export its value for {self.settings.base_url}.")
            if not (secret.isascii() and secret.isprintable()):
                raise InputError(
                    f"{name} holds characters that no key or header has. Export the value alone."
                )
        return secrets

    @cached_property
    def _client(self) -> _Client:
        settings = self.settings
        # Given no key, the client would send OPENAI_API_KEY to whichever server the recipe names.
        client = _Client(
            base_url=settings.base_url,
            api_key=self._secrets[settings.key_variable] if settings.key_variable else "none",
            timeout=openai.Timeout(settings.timeout, connect=min(settings.timeout, 10)),
            max_retries=0,
        )
        client.named_headers = {
            header: self._secrets[name] for header, name in settings.header_variables.items()
        }
        return client

    def _masked(self, text: str) -> str:
        for secret in sorted(self._secrets.values(), key=len, reverse=True):
            text = text.replace(secret, "***")
        return text

    def _without_keys(self, answer: object) -> object:
        """Masks the keys in a whole answer. A short one is a placeholder, which may occur by chance."""
        text = json.dumps(answer)
        for secret in (one for one in self._secrets.values() if len(one) >= SHORTEST_KEY):
            text = text.replace(json.dumps(secret)[1:-1], "***")
        return json.loads(text)

    def _describe(self, fault: Fault) -> str:
        return f"{self.settings.model} at {self.settings.base_url} failed: {fault.cause}. {fault.fix}"
