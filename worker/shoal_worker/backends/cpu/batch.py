"""A step's inputs, in arrays at fixed addresses, which is where the recorded kernels look."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from shoal_worker.backends.cpu.attention import SEGMENT
from shoal_worker.backends.interface import Capacity, Span
from shoal_worker.cache.kinds import BLOCK_TOKENS, FullAttention, blocks_for

_SHORT_SPAN = 4  # tokens; too few to keep the threads busy, unless their segments are shared out


class Extent(IntEnum):
    """The counts that differ from step to step."""

    TOKENS = 0
    OUTPUTS = 1
    TASKS = 2


class Task(NamedTuple):
    """Attention for some tokens of one block, over a run of segments."""

    token: int
    tokens: int
    position: int
    table: int  # where its sequence's blocks start in `Batch.tables`
    first_segment: int
    end_segment: int
    slot: int  # of its first token's partial


class Batch:
    def __init__(self, capacity: Capacity) -> None:
        tokens = capacity.step_tokens
        self._spare_slots = 2 * -(-capacity.context // SEGMENT)
        self.slots = tokens + self._spare_slots
        self.tokens = np.zeros(tokens, np.int32)
        self.places = np.zeros((tokens, 2), np.int32)
        self.sources = np.zeros((tokens, 3), np.int32)
        self.tasks = np.zeros((self.slots, len(Task._fields)), np.int32)
        self.tables = np.zeros(capacity.sequences * blocks_for(capacity.context) + 1, np.int32)
        self.outputs = np.zeros(capacity.sequences, np.int32)

    def fill(self, spans: Sequence[Span]) -> tuple[int, int, int]:
        """Describe a step, and return its extents."""
        tokens: list[int] = []
        tables: list[int] = []
        outputs: list[int] = []
        places: list[tuple[int, int]] = []
        sources: list[tuple[int, int, int]] = []
        tasks: list[Task] = []
        slot = 0
        for span in spans:
            table, position = span.tables[FullAttention()], span.start
            stop = position + len(span.tokens)
            while position < stop:
                block, offset = divmod(position, BLOCK_TOKENS)
                count, segments = (
                    min(stop - position, BLOCK_TOKENS - offset),
                    position // SEGMENT + 1,
                )
                room = self._spare_slots - (slot - len(places)) >= count * (segments - 1)
                shares = segments if room and len(span.tokens) <= _SHORT_SPAN else 1
                each = segments // shares
                for share in range(shares):
                    run = share * each, (share + 1) * each, slot + share * count
                    tasks.append(Task(len(places), count, position, len(tables), *run))
                places += [(position + i, table[block]) for i in range(count)]
                sources += [(slot + i, shares, count) for i in range(count)]
                position, slot = position + count, slot + count * shares
            tokens += span.tokens
            tables += table
            if span.wants_logits:
                outputs.append(len(tokens) - 1)
        for array, values in (
            (self.tokens, tokens),
            (self.places, places),
            (self.sources, sources),
            (self.tasks, tasks),
            (self.tables, tables),
            (self.outputs, outputs),
        ):
            array[: len(values)] = values
        return len(tokens), len(outputs), len(tasks)
