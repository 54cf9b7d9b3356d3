"""Why a request gets no answer, other than a field that is wrong (`RequestError`)."""

from shoal_core.errors import RequestError, ShoalError
from shoal_core.messages import Failure


class ContextError(RequestError):
    """`tokens` is None for a prompt so long that it was not worth counting."""

    def __init__(self, tokens: int | None, context: int) -> None:
        size = f"has {tokens:,} tokens" if tokens else f"has far more than {context:,} tokens"
        super().__init__(
            f"the prompt {size} and exceeds the available context size: the context is "
            f"{context:,}, which must hold the reply too (shorten the prompt, or raise --ctx)"
        )
        self.tokens, self.context = tokens, context


class OverloadedError(ShoalError):
    """The queue is full."""


class UnavailableError(ShoalError):
    """The server is starting or stopping."""


class DecodeError(ShoalError):
    def __init__(self, reason: Failure) -> None:
        super().__init__(_EXPLANATIONS[reason])
        self.reason = reason


_EXPLANATIONS = {
    Failure.WORKER_DIED: "the worker died each time that it ran this request",
    Failure.WORKER_HUNG: "the worker hung each time that it ran this request",
    Failure.NON_FINITE: "the model's logits were not finite (its file may be damaged)",
    Failure.OUT_OF_MEMORY: "the worker ran out of memory (lower --cache-tokens)",
    Failure.BACKEND_ERROR: "the back end failed on this request (see the server's log)",
}
