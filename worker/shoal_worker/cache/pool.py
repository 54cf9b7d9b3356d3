"""Blocks of one kind: who holds them, and which of them can be found again."""

from collections import OrderedDict


class Pool:
    """A block is *pinned* while a sequence holds it. After that it is *idle* if it was published
    under a key, and otherwise *free*. Idle blocks are evicted oldest first, once none is free.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        self._free = list(reversed(range(size)))  # a stack, so that touched memory is used again
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._blocks: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def __contains__(self, key: bytes) -> bool:
        return key in self._blocks

    def take(self) -> int:
        """Pin a block to write in. One must be available."""
        if self._free:
            block = self._free.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._blocks[self._keys.pop(block)]
        self._holders[block] = 1
        return block

    def share(self, key: bytes) -> int:
        """Pin a published block."""
        block = self._blocks[key]
        self._holders[block] += 1
        self._idle.pop(block, None)
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Offer a finished block. If its twin got there first, this one stays private."""
        if self._blocks.setdefault(key, block) == block:
            self._keys[block] = key

    def release(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block] == 0:
            if block in self._keys:
                self._idle[block] = None
            else:
                self._free.append(block)
