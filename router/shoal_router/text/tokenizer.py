"""Text to the ids that llama.cpp gives, and ids to bytes, from a GGUF file's metadata alone."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from os.path import commonprefix

import tokenizers
from gguf import TokenType
from tokenizers import Regex, normalizers, pre_tokenizers
from tokenizers.models import BPE

from shoal_core.errors import RequestError
from shoal_core.modelfile import ModelFile
from shoal_router.text.pretokenizers import PRE_TOKENIZERS
from shoal_router.text.vocabulary import Vocabulary, array, per_token

tokenizers.set_max_threads(1)  # the cores belong to the workers

_CONTROL = (TokenType.CONTROL, TokenType.UNKNOWN)
_ORDINARY = (TokenType.NORMAL, TokenType.BYTE, TokenType.USER_DEFINED, TokenType.UNUSED)

# Byte-level BPE writes each byte as a letter: itself if printable, else the next from U+0100.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_LETTERS = [chr(256 + _UNPRINTABLE.index(b) if b in _UNPRINTABLE else b) for b in range(256)]
_TO_LATIN1 = {ord(letter): byte for byte, letter in enumerate(_LETTERS)}
_ALPHABET = frozenset(_LETTERS)


class Tokenizer:
    """Immutable, so any thread may use it."""

    def __init__(self, file: ModelFile) -> None:
        kind = file.get("tokenizer.ggml.model", str)
        if kind not in _SCHEMES:
            raise file.error(f"the tokenizer {kind!r} is not supported (only gpt2 and llama are)")
        try:
            scheme = _SCHEMES[kind](file)
            vocabulary = scheme.vocabulary
            self._encoder = scheme.encoder.compile()
            self._spellings = list(map(scheme.spell, vocabulary.texts, vocabulary.types))
            self.control = Spellings(vocabulary.of_type(*_CONTROL))
            self._user_defined = Spellings(vocabulary.of_type(TokenType.USER_DEFINED))
        except (ValueError, RecursionError) as error:
            raise file.error(f"the vocabulary is malformed: {str(error)!r}") from error
        self._pieces = self._spellings.copy()
        for token in self.control.tokens.values():
            self._pieces[token] = b""
        self.size = len(vocabulary.texts)
        self.named = vocabulary.named
        self.end_tokens = vocabulary.end_tokens
        self.longest_piece = max(map(len, self._spellings))  # no token covers more characters
        self._add_bos = file.get("tokenizer.ggml.add_bos_token", bool, scheme.add_bos)
        if self._add_bos and "bos" not in self.named:
            raise file.error("the tokenizer adds a BOS token, but has none")

    def encode(self, text: str) -> list[int]:
        """The ids of a raw prompt, in which a control token's spelling is that token."""
        return self.encode_parts(self.control.split(text))

    def encode_parts(self, parts: Iterable[str | int]) -> list[int]:
        """The ids of a prompt made of tokens and of text, which never yields a control token."""
        ids: list[int] = []
        for part in parts:
            for run in self._user_defined.split(part) if isinstance(part, str) else [part]:
                ids += self._encode_run(run) if isinstance(run, str) else [run]
        if self._add_bos and ids[:1] != [self.named["bos"]]:
            ids.insert(0, self.named["bos"])
        return ids

    def piece(self, token: int) -> bytes:
        """What the token adds to a reply: nothing, for a control token."""
        return self._pieces[token]

    def spelling(self, token: int) -> bytes:
        return self._spellings[token]

    def _encode_run(self, text: str) -> list[int]:
        check_unicode(text)
        try:
            ids = self._encoder.encode(text).ids
        except ValueError as error:
            raise RequestError(f"the text cannot be tokenized: {error}") from error
        if (byte := max(ids) - self.size) >= 0:
            raise RequestError(
                f"the text holds the byte 0x{byte:02X}, for which the model has no token "
                "(remove that character)"
            )
        return ids


class Spellings:
    """Finds tokens in text by their spelling: the leftmost, and there the longest."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self.tokens = tokens
        self.pattern = re.compile(f"({_trie(sorted(tokens))})" if tokens else r"\A(?!)")

    def split(self, text: str) -> list[str | int]:
        parts = enumerate(self.pattern.split(text))
        return [self.tokens[part] if index % 2 else part for index, part in parts if part]


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        code = ord(text[error.start])
        raise RequestError(f"the text holds U+{code:X}, half of a surrogate pair") from None


def _trie(words: list[str]) -> str:
    """A pattern for sorted words that, unlike `a|b|c`, does not slow down with their number."""
    stem = commonprefix(words)  # noqa: RUF071 (these are no paths)
    if len(words) == 1:
        return re.escape(stem)
    tails = groupby((word[len(stem) :] for word in words), key=lambda tail: tail[:1])
    branches = [_trie(list(group)) for _, group in tails]
    return f"{re.escape(stem)}(?:{'|'.join(reversed(branches))})"  # an empty tail comes last


@dataclass(frozen=True)
class _Scheme:
    vocabulary: Vocabulary
    encoder: tokenizers.Tokenizer
    decode: Callable[[str], bytes]  # a normal token's text to its bytes
    add_bos: bool  # where the file does not say

    def spell(self, text: str, kind: int) -> bytes:
        if kind == TokenType.NORMAL:
            return self.decode(text)
        if kind == TokenType.BYTE:
            return bytes([int(text[3:5], 16)])
        return text.encode() if kind in (*_CONTROL, TokenType.USER_DEFINED) else b""


def _ordinary_ids(vocabulary: Vocabulary, byte_tokens: Iterable[str]) -> dict[str, int]:
    """The tokens that text may yield. A byte without one gets the id `size + byte`, so that it
    is noticed and not dropped."""
    missing = {text: len(vocabulary.texts) + byte for byte, text in enumerate(byte_tokens)}
    return missing | vocabulary.of_type(*_ORDINARY)


def _byte_level(file: ModelFile) -> _Scheme:
    name = file.get("tokenizer.ggml.pre", str, "") or "default"
    if name not in PRE_TOKENIZERS:
        raise file.error(f"the pre-tokenizer {name!r} is not supported (see docs/text.md)")
    family = PRE_TOKENIZERS[name]
    vocabulary = Vocabulary.read(file, {"bos": 11, "eos": 11})
    ids = _ordinary_ids(vocabulary, _LETTERS)
    for text in [text for text in ids if not _ALPHABET.issuperset(text)]:
        del ids[text]
    merges = []
    for merge in dict.fromkeys(array(file, "merges", str)):
        left, space, right = merge.partition(" ")
        if not space:
            raise file.error(f"the merge {merge[:40]!r} is not a pair of tokens")
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    model = BPE(ids, merges, byte_level=True, ignore_merges=family.whole_words)
    encoder = tokenizers.Tokenizer(model)
    splits = [pre_tokenizers.Split(Regex(pattern)) for pattern in family.patterns]
    encoder.pre_tokenizer = pre_tokenizers.Sequence(splits)

    def decode(text: str) -> bytes:
        return text.translate(_TO_LATIN1).encode("latin-1") if text in ids else text.encode()

    return _Scheme(vocabulary, encoder, decode, family.add_bos)


def _sentencepiece(file: ModelFile) -> _Scheme:
    vocabulary = Vocabulary.read(file, {"unknown": 0, "bos": 1, "eos": 2})
    scores = per_token(file, "scores", len(vocabulary.texts), 0.0, float, int)
    ids = _ordinary_ids(vocabulary, (f"<0x{byte:02X}>" for byte in range(256)))
    # SentencePiece joins whichever neighbours make the best token, so each way to cut a token in
    # two is a merge. It gives a tie to the leftmost pair, which in a run is the longest so far.
    ranked = sorted(
        (-scores[token], -cut, token, (text[:cut], text[cut:]))
        for text, token in vocabulary.of_type(TokenType.NORMAL, TokenType.USER_DEFINED).items()
        for cut in range(1, len(text))
        if text[:cut] in ids and text[cut:] in ids
    )
    encoder = tokenizers.Tokenizer(BPE(ids, [rank[-1] for rank in ranked], byte_fallback=True))
    steps: list[normalizers.Normalizer] = [normalizers.Replace(" ", "▁")]
    if file.get("tokenizer.ggml.add_space_prefix", bool, True):
        steps.append(normalizers.Prepend("▁"))  # to each run of text between special tokens
    encoder.normalizer = normalizers.Sequence(steps)
    return _Scheme(vocabulary, encoder, lambda text: text.replace("▁", " ").encode(), add_bos=True)


_SCHEMES = {"gpt2": _byte_level, "llama": _sentencepiece}
