"""The cache of a replica: a pool for each kind of state, and each sequence's claim on them.

A step goes `reserve`, run, `commit`. Nothing that another sequence can see changes before the
commit, and after a failure `release` is all there is to do. The next step may be reserved before
this one is committed.
"""

import hashlib
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field

from shoal_worker.cache.kinds import BLOCK_TOKENS, Kind
from shoal_worker.cache.pool import Pool

HOLE = -1  # a table's entry for a block that is no longer needed


@dataclass(eq=False)
class Claim:
    """A sequence, as the cache sees it."""

    tokens: "array[int]"
    salt: bytes = b""
    tables: dict[Kind, list[int]] = field(default_factory=dict)
    reserved: dict[Kind, list[int]] = field(default_factory=dict)
    _keys: list[bytes] = field(default_factory=list)

    def key(self, index: int) -> bytes:
        """The name of a whole block: a hash of the salt and of every token up to its end."""
        while (known := len(self._keys)) <= index:
            parent = self._keys[-1] if known else hashlib.sha256(self.salt).digest()
            block = self.tokens[known * BLOCK_TOKENS : (known + 1) * BLOCK_TOKENS]
            self._keys.append(hashlib.sha256(parent + block.tobytes()).digest())
        return self._keys[index]


class PagedCache:
    def __init__(self, sizes: Mapping[Kind, int]) -> None:
        self.pools = {kind: Pool(size) for kind, size in sizes.items()}

    @property
    def keeps_every_block(self) -> bool:
        """Whether a prefix can be reused from any block that a step has finished."""
        return bool(self.pools) and all(kind.appends for kind in self.pools)

    def occupancy(self) -> dict[str, float]:
        return {kind.name: 1 - pool.available / pool.size for kind, pool in self.pools.items()}

    def reusable(self, claim: Claim) -> int:
        """How many leading tokens every pool can supply. The last is left to give its logits."""
        blocks = (len(claim.tokens) - 1) // BLOCK_TOKENS if self.pools else 0
        # A shorter prefix may need blocks that a longer one did not, so each kind is asked again.
        while (missing := self._first_missing(claim, blocks)) is not None:
            blocks = missing
        return blocks * BLOCK_TOKENS

    def _first_missing(self, claim: Claim, blocks: int) -> int | None:
        for kind, pool in self.pools.items():
            for index in kind.needed(blocks * BLOCK_TOKENS):
                if claim.key(index) not in pool:
                    return index
        return None

    def attach(self, claim: Claim, computed: int) -> None:
        """Pin a prefix that `reusable` has just found, or none."""
        for kind, pool in self.pools.items():
            needed = kind.needed(computed)
            claim.tables[kind] = [HOLE] * needed.start + [pool.share(claim.key(i)) for i in needed]

    def has_room(self, *runs: tuple[int, int]) -> bool:
        """For these runs of positions, each a start and a stop, all at once."""
        return all(
            sum(len(kind.written(*run)) for run in runs) <= pool.available
            for kind, pool in self.pools.items()
        )

    def reserve(self, claim: Claim, start: int, stop: int) -> dict[Kind, list[int]] | None:
        """Take all the blocks for a step, or none. The result is the tables that it runs with."""
        if not self.has_room((start, stop)):
            return None
        for kind, pool in self.pools.items():
            claim.reserved.setdefault(kind, []).extend(
                pool.take() for _ in kind.written(start, stop)
            )
        return {kind: claim.tables[kind] + claim.reserved[kind] for kind in self.pools}

    def withdraw(self, claim: Claim, start: int, stop: int) -> None:
        """Undo the last `reserve`."""
        for kind, pool in self.pools.items():
            for _ in kind.written(start, stop):
                pool.release(claim.reserved[kind].pop())

    def commit(self, claim: Claim, start: int, stop: int) -> None:
        """Publish the blocks that a step finished, and let go of those that it left behind."""
        for kind, pool in self.pools.items():
            table, written = claim.tables[kind], kind.written(start, stop)
            kept, reserved = kind.needed(start), claim.reserved[kind]
            if not kind.appends:
                self._drop(pool, table, kept)
            taken, claim.reserved[kind] = reserved[: len(written)], reserved[len(written) :]
            table[written.start :] = [HOLE] * (written.start - len(table)) + taken
            for index in range(start // BLOCK_TOKENS, stop // BLOCK_TOKENS):
                if table[index] != HOLE:
                    pool.publish(table[index], claim.key(index))
            self._drop(pool, table, range(kept.start, kind.needed(stop).start))

    def release(self, claim: Claim) -> None:
        for holdings in (claim.reserved, claim.tables):
            for kind, blocks in holdings.items():
                self._drop(self.pools[kind], blocks, range(len(blocks)))
            holdings.clear()

    @staticmethod
    def _drop(pool: Pool, table: list[int], indices: range) -> None:
        for index in reversed(indices):  # so that a prefix outlives what follows it
            if table[index] != HOLE:
                pool.release(table[index])
                table[index] = HOLE
