"""What the clients take and return, and how that is written on the wire."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, TypedDict

import httpx

from shoal_core.errors import ShoalError

Json = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Messages
"""Text to continue, token ids to continue, or a chat to answer."""
_PROMPT_KINDS = "a prompt is text, or a list of token ids or of messages (for many: generate_many)"


class Parameters(TypedDict, total=False):
    model: str
    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repeat_penalty: float
    repeat_last_n: int
    seed: int
    stop: str | Sequence[str]
    n: int
    logprobs: int  # how many of the likeliest tokens to list beside the chosen one
    logit_bias: Mapping[int, float]
    ignore_eos: bool
    cache_prompt: bool
    chat_template_kwargs: Mapping[str, Any]


@dataclass(frozen=True)
class Logprob:
    token: str
    logprob: float
    top: Mapping[str, float]


@dataclass(frozen=True)
class Choice:
    """One answer or, in a stream, its next token."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"] | None
    logprobs: list[Logprob] | None


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class Completion:
    choices: list[Choice]
    usage: Usage
    seed: int  # with it, the same request gives the same tokens again

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids


class ApiError(ShoalError):
    """The server refused or failed a request. `status` is None if it gave none."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class BulkError(ShoalError):
    """Some of many prompts failed. `results` has a completion or an error for each, in order."""

    def __init__(self, results: list[Completion | ApiError]) -> None:
        failed = [index for index, result in enumerate(results) if isinstance(result, ApiError)]
        first = f"prompt {failed[0]}: {results[failed[0]]}"
        super().__init__(f"{len(failed)} of {len(results)} prompts failed ({first})")
        self.results = results


def as_chat(messages: str | Messages) -> Messages:
    return [{"role": "user", "content": messages}] if isinstance(messages, str) else messages


def write_request(prompt: Prompt, parameters: Parameters, stream: bool) -> tuple[str, bytes]:
    """The route and the body. Whatever JSON can hold is sent, for the server to judge."""
    body: Json = {**parameters, "stream": stream, "return_token_ids": True}
    if isinstance(prompt, str):
        route, body["prompt"] = "/v1/completions", prompt
    elif isinstance(prompt, bytes | Mapping):
        raise TypeError(_PROMPT_KINDS)
    elif all(isinstance(item, Integral) for item in prompt):
        route, body["prompt"] = "/v1/completions", list(prompt)
    elif all(isinstance(item, Mapping) for item in prompt):
        route, body["messages"] = "/v1/chat/completions", list(prompt)
        if body.get("logprobs") is not None:
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    else:
        raise TypeError(_PROMPT_KINDS)
    return route, json.dumps(body, default=_plain_number).encode()


def _plain_number(value: object) -> float:
    """NumPy's, as a rule."""
    if not isinstance(value, Real):
        raise TypeError(f"{type(value).__name__} cannot be sent as JSON")
    return int(value) if isinstance(value, Integral) else float(value)


def read_error(response: httpx.Response) -> ApiError:
    try:
        return ApiError(response.json()["error"]["message"], response.status_code)
    except (ValueError, LookupError, TypeError):  # from a proxy, say
        return ApiError(
            f"the server answered with HTTP {response.status_code}", response.status_code
        )


def read_completion(body: Json) -> Completion:
    usage = body["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    counts = Usage(usage["prompt_tokens"], cached, usage["completion_tokens"])
    return Completion(list(map(_read_choice, body["choices"])), counts, body["seed"])


class EventReader:
    """Server-sent events, from bytes as they come."""

    def __init__(self) -> None:
        self._rest = b""
        self._done = False

    def feed(self, data: bytes) -> Iterator[Choice]:
        # Not by text lines: those also end at U+2028 and its like, which a model may well write.
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if line == b"data: [DONE]":
                self._done = True
            elif line.startswith(b"data: "):
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    raise ApiError(event["error"]["message"])
                yield from map(_read_choice, event["choices"])

    def finish(self) -> None:
        if not self._done:
            raise ApiError("the stream broke off before its end")


def _read_choice(choice: Json) -> Choice:
    logprobs, given = None, choice["logprobs"]
    if "text" in choice:
        text = choice["text"]
        if given:
            logprobs = list(
                map(Logprob, given["tokens"], given["token_logprobs"], given["top_logprobs"])
            )
    else:
        text = (choice.get("message") or choice["delta"])["content"]
        if given:
            logprobs = [
                Logprob(
                    e["token"], e["logprob"], {t["token"]: t["logprob"] for t in e["top_logprobs"]}
                )
                for e in given["content"]
            ]
    return Choice(choice["index"], text, choice["token_ids"], choice["finish_reason"], logprobs)
