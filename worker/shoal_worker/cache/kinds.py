"""The kinds of state that a layer keeps for a sequence. Each has a pool, and this small policy.

Positions are cut into blocks, and a sequence's table has an entry for each. A policy says which
entries it takes to go on from a given count of tokens, and which a step has to add. Prefix reuse,
reservation and eviction all follow from those two answers. A layer with no state, as in an
encoder, declares none and has no pool.
"""

from dataclasses import dataclass
from typing import ClassVar

BLOCK_TOKENS = 32


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(frozen=True)
class FullAttention:
    """Every position's key and value."""

    name: ClassVar[str] = "full"
    appends: ClassVar[bool] = True  # a step adds to the blocks that it finds, and keeps them

    def needed(self, computed: int) -> range:
        """The entries that a step reads, when it starts after `computed` tokens."""
        return range(blocks_for(computed))

    def written(self, start: int, stop: int) -> range:
        """The entries that get a new block, in a step over positions `start` to `stop`."""
        return range(blocks_for(start), blocks_for(stop))


@dataclass(frozen=True)
class SlidingWindow(FullAttention):
    """The keys and values of the last `window` positions, counting the token itself."""

    name: ClassVar[str] = "window"
    window: int

    def needed(self, computed: int) -> range:
        return range(max(computed - self.window + 1, 0) // BLOCK_TOKENS, blocks_for(computed))


@dataclass(frozen=True)
class Recurrent:
    """One state for the whole past, filed under the block of the last token that went into it.

    A step reads the old state and writes a new block, so a failed step has spoiled nothing. A
    state that stands exactly at the end of a block is a snapshot, which others can start from.
    """

    name: ClassVar[str] = "recurrent"
    appends: ClassVar[bool] = False

    def needed(self, computed: int) -> range:
        return range(blocks_for(computed))[-1:]

    def written(self, start: int, stop: int) -> range:
        return self.needed(stop)


Kind = FullAttention | SlidingWindow | Recurrent


@dataclass(frozen=True)
class LayerState:
    kind: Kind
    block_bytes: int
