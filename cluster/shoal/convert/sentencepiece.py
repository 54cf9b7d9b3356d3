"""The few fields of a SentencePiece `tokenizer.model` (a protobuf message) that GGUF needs."""

import struct
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gguf import TokenType

from shoal.convert.checkpoint import read_bytes
from shoal_core.errors import ModelError

_BPE = 2


@dataclass(frozen=True)
class Token:
    text: str
    type: TokenType
    score: float = 0.0


def read_pieces(path: Path) -> tuple[list[Token], bool]:
    """The pieces in order of id, and whether text gains a leading space."""
    try:
        model = _fields(read_bytes(path))
        pieces = [_piece(_fields(piece)) for piece in model[1]]
        trainer, normalizer = _fields(model[2][0]), _fields(model[3][0])
    except (IndexError, KeyError, ValueError, TypeError, AttributeError, struct.error) as error:
        raise ModelError(f"{path}: not a SentencePiece model, or cut short") from error
    algorithm, character_map, add_prefix = trainer[3], normalizer[2], normalizer[3]
    if algorithm != [_BPE]:
        raise ModelError(f"{path}: cannot convert SentencePiece's unigram model, only its BPE")
    if any(character_map):
        raise ModelError(f"{path}: cannot convert a tokenizer with a normalization table")
    return pieces, add_prefix != [0]


def _piece(fields: dict[int, list[Any]]) -> Token:
    # GGUF's token types are SentencePiece's, number for number.
    (text,), (score,), (kind,) = fields[1], fields[2] or [bytes(4)], fields[3] or [1]
    return Token(text.decode(), TokenType(kind), struct.unpack("<f", score)[0])


def _fields(message: bytes) -> dict[int, list[Any]]:
    """The values under each field number: integers for varints, bytes for the rest."""
    fields: dict[int, list[Any]] = defaultdict(list)
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == 0:
            value, at = _varint(message, at)
            fields[number].append(value)
        else:
            size, at = _varint(message, at) if wire_type == 2 else ({1: 8, 5: 4}[wire_type], at)
            fields[number].append(struct.unpack_from(f"{size}s", message, at)[0])
            at += size
    return fields


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (message[at + index] & 127) << 7 * index
        if message[at + index] < 128:
            return value, at + index + 1
    raise ValueError("a varint of more than 64 bits")
