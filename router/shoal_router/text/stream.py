"""A reply's tokens to its text, as they arrive."""

import codecs
from collections.abc import Sequence

from shoal_router.text.tokenizer import Tokenizer


class TextStream:
    """Whatever `push` and `finish` return, joined, is the reply up to its first stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str]) -> None:
        self.stopped = False
        self._piece = tokenizer.piece
        self._stops = [text for text in stop if text]
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # always the beginning of a stop string, so shorter than the longest

    def push(self, token: int) -> str:
        """The text that is now safe to send."""
        return self._release(self._decoder.decode(self._piece(token)))

    def finish(self) -> str:
        """The text that was held back."""
        text = self._release(self._decoder.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, new: str) -> str:
        if self.stopped:
            return ""
        text = self._held + new
        end = len(text)
        for stop in self._stops:
            if stop in text:
                self.stopped, self._held = True, ""
                return text[: min(text.index(stop) for stop in self._stops if stop in text)]
            end = min(end, _may_begin(stop, text))
        self._held = text[end:]
        return text[:end]


def _may_begin(stop: str, text: str) -> int:
    """The first place from which `text` could go on to spell `stop`; at worst, its end."""
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
