"""A served model. Every dialect translates its requests into a `Job`, and this admits them."""

import asyncio
import dataclasses
import itertools
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from shoal_core.errors import RequestError
from shoal_core.messages import Deployment, Sampling, Submit
from shoal_router.errors import ContextError, OverloadedError, UnavailableError
from shoal_router.generation import Choice, Generation
from shoal_router.metrics import Metrics
from shoal_router.replica import Replica, Worker
from shoal_router.text.stream import TextStream
from shoal_router.text.template import ChatTemplate
from shoal_router.text.tokenizer import Tokenizer

_ALWAYS_COUNTED = 1 << 20  # characters; up to here, even a hopeless prompt is quick to tokenize


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template


Prompt = str | list[int] | Chat


@dataclass(frozen=True)
class Job:
    prompts: Sequence[Prompt]
    sampling: Sampling
    n: int = 1  # choices for each prompt
    max_tokens: int | None = None  # at most what the context leaves
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    reuse: bool = True
    salt: bytes = b""


class Service:
    def __init__(self, deployment: Deployment, spawn: Callable[[], Worker], max_queue: int) -> None:
        self.deployment = deployment
        self.created = int(time.time())
        self.metrics = Metrics(deployment.name)
        self.replica = Replica(deployment, spawn, self.metrics)
        self._places = deployment.options.max_running + max_queue
        self._taken = 0
        self._ids = itertools.count()
        self._generations: set[Generation] = set()
        self._open = False

    @property
    def state(self) -> str:
        return self.replica.state if self._open else "loading"

    async def run(self) -> None:
        """Load, and serve until cancelled. It raises if the model cannot be served."""
        replica = asyncio.create_task(self.replica.run())
        try:
            self.tokenizer = await asyncio.to_thread(Tokenizer, self.deployment.file)
            self._template = ChatTemplate(self.deployment.file, self.tokenizer)
            self._open = True
            await replica
        finally:
            self._open = False
            replica.cancel()
            for generation in self._generations:
                generation.abort(UnavailableError("the server is shutting down"))

    @asynccontextmanager
    async def generate(self, job: Job) -> AsyncIterator[Generation]:
        """Start a job, or raise why not. Leaving the block stops whatever still runs."""
        arrived, count = time.monotonic(), len(job.prompts) * job.n
        self._check_room(count)
        self._taken += count
        try:
            prompts = await asyncio.to_thread(self._encode_all, job.prompts)
            generation = Generation(
                self.replica, self.metrics, self._choices(job, prompts), arrived
            )
            self._generations.add(generation)
            try:
                generation.start()
                yield generation
            finally:
                generation.abort()
                self._generations.remove(generation)
        finally:
            self._taken -= count

    def _check_room(self, count: int) -> None:
        if self.state == "loading":
            raise UnavailableError("the model is not loaded yet")
        if count > self._places:
            raise RequestError(
                f"the request asks for {count:,} choices; the server holds {self._places:,} "
                "(send fewer at a time, or raise --max-queue)"
            )
        if self._taken + count > self._places:
            self.metrics.rejected.inc()
            raise OverloadedError(
                f"the server holds {self._taken:,} of at most {self._places:,} sequences "
                "(try again later, or raise --max-queue)"
            )

    def _encode_all(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        encoded: list[list[int]] = []
        try:
            for prompt in prompts:
                encoded.append(self._encode(prompt))
        except RequestError as error:
            if len(prompts) > 1:
                error.args = (f"prompt {len(encoded)}: {error}",)
            raise
        return encoded

    def _encode(self, prompt: Prompt) -> list[int]:
        context = self.deployment.context
        parts = [m["content"] for m in prompt.messages] if isinstance(prompt, Chat) else [prompt]
        if sum(map(len, parts)) > max(context * self.tokenizer.longest_piece, _ALWAYS_COUNTED):
            raise ContextError(None, context)
        if isinstance(prompt, Chat):
            tokens = self._template.encode(prompt.messages, **prompt.variables)
        elif isinstance(prompt, str):
            tokens = self.tokenizer.encode(prompt)
        else:
            tokens = self._in_vocabulary(prompt, "prompt")
        if not tokens:
            raise RequestError("the prompt is empty", "prompt")
        if len(tokens) >= context:
            raise ContextError(len(tokens), context)
        return tokens

    def _in_vocabulary(self, tokens: list[int], param: str) -> list[int]:
        size = self.tokenizer.size
        if (stray := next((id for id in tokens if not 0 <= id < size), None)) is not None:
            raise RequestError(f"{param} has the token {stray}; ids are 0 to {size - 1}", param)
        return tokens

    def _choices(self, job: Job, prompts: list[list[int]]) -> list[Choice]:
        ends, bias = self.tokenizer.end_tokens, dict(job.sampling.logit_bias)
        self._in_vocabulary(list(bias), "logit_bias")
        if job.ignore_eos:
            bias |= dict.fromkeys(ends, -math.inf)
        if list(bias.values()).count(-math.inf) == self.tokenizer.size:
            raise RequestError("logit_bias bans every token", "logit_bias")
        choices = []
        for index, (prompt, choice) in enumerate(itertools.product(prompts, range(job.n))):
            room = self.deployment.context - len(prompt)
            request = Submit(
                next(self._ids),
                prompt,
                min(job.max_tokens or room, room),
                dataclasses.replace(job.sampling, logit_bias=bias, choice=choice),
                ends,
                salt=job.salt,
                reuse=job.reuse,
            )
            choices.append(Choice(index, request, TextStream(self.tokenizer, job.stop)))
        return choices
