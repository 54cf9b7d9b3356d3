"""A conversation in the terminal."""

import re
import sys

from shoal.client import Client
from shoal.replies import ApiError, Parameters

# Without them, a model's output cannot move the cursor, retitle the window or set the clipboard.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("", text)


class Conversation:
    def __init__(self, client: Client, system: str | None, parameters: Parameters) -> None:
        self._client, self._parameters = client, parameters
        self._opening = [{"role": "system", "content": system}] if system else []
        self._turns: list[dict[str, str]] = []

    def say(self, text: str) -> None:
        """Print the answer as it comes. A turn that fails or is interrupted is not remembered."""
        question, answer, finish = {"role": "user", "content": text}, "", None
        try:
            messages = [*self._opening, *self._turns, question]
            for chunk in self._client.stream(messages, **self._parameters):
                print(printable(chunk.text), end="", flush=True)
                answer, finish = answer + chunk.text, chunk.finish_reason
        finally:
            if answer:
                print()
        if finish == "length":
            print("(cut short by --max-tokens or the context)", file=sys.stderr)
        self._turns += [question, {"role": "assistant", "content": answer}]

    def interact(self) -> None:
        import readline  # gives `input` editing and a history

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
        print("/clear forgets the conversation, Ctrl-C stops an answer, and /exit leaves.")
        while True:
            try:
                text = input("> ").strip()
                if text == "/exit":
                    return None
                if text == "/clear":
                    self._turns.clear()
                elif text:
                    self.say(text)
            except EOFError:
                return print()
            except ApiError as error:
                print(f"error: {printable(str(error))}", file=sys.stderr)
            except KeyboardInterrupt:
                print()
