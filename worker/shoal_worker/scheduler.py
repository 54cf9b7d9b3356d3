"""Which tokens of which sequences go into the next step.

Sequences start in the order in which they came. The oldest is never preempted and the pool holds
a whole context, so every step advances it, and every sequence ends.
"""

from array import array
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from shoal_core.config import ModelOptions
from shoal_core.messages import Event, Load, Preempted, Started, Submit
from shoal_worker.backends.interface import Span
from shoal_worker.cache.kinds import BLOCK_TOKENS
from shoal_worker.cache.paged import Claim, PagedCache


class Sequence:
    """Tokens, and a count of how many are computed. Every change of state edits only those two."""

    def __init__(self, request: Submit) -> None:
        self.request = request
        self.tokens = array("i", [*request.prompt, *request.emitted])
        self.computed = 0
        self.claim = Claim(self.tokens, request.salt)
        self.started = False

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def emitted(self) -> int:
        return len(self.tokens) - len(self.request.prompt)


Spans = dict[Sequence, Span]


@dataclass
class Plan:
    budget: int  # prompt tokens that it can still take
    spans: Spans = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)


class Scheduler:
    def __init__(self, cache: PagedCache, options: ModelOptions) -> None:
        self._cache, self._options = cache, options
        self._running: dict[Sequence, None] = {}  # oldest first
        self._waiting: deque[Sequence] = deque()
        self._by_id: dict[int, Sequence] = {}

    @property
    def idle(self) -> bool:
        return not self._by_id

    @property
    def load(self) -> Load:
        return Load(len(self._running), len(self._waiting), self._cache.occupancy())

    def runs(self, sequence: Sequence) -> bool:
        return sequence in self._running

    def add(self, request: Submit) -> None:
        self._by_id[request.id] = Sequence(request)
        self._waiting.append(self._by_id[request.id])

    def remove(self, id: int) -> None:
        """End a sequence, for whatever reason. One that has ended already is ignored."""
        if sequence := self._by_id.pop(id, None):
            if sequence in self._running:
                del self._running[sequence]
            else:
                self._waiting.remove(sequence)
            self._cache.release(sequence.claim)

    def plan(self) -> Plan:
        """Reserve the next step. Each of its spans is then committed, or its sequence removed."""
        plan = Plan(self._options.chunk_tokens)
        if any(sequence.pending == 1 for sequence in self._running):
            plan.budget = min(plan.budget, self._options.busy_chunk_tokens)
        # A prompt that outlasts this step is sure of half of it. Short ones may pass in the rest.
        first = next((sequence for sequence in self._running if sequence.pending > 1), None)
        long = first if first and first.pending > plan.budget else None
        held = (plan.budget + 1) // 2 if long else 0
        plan.budget -= held
        for sequence in [sequence for sequence in self._running if sequence is not long]:
            self._advance(sequence, plan)
        while self._waiting and plan.budget and len(self._running) < self._options.max_running:
            if not self._admit(self._waiting[0], plan, long):
                break
            self._advance(self._waiting.popleft(), plan)
        if long:
            plan.budget += held
            self._advance(long, plan)
        return plan

    def plan_ahead(self, rows: Mapping[Sequence, int]) -> Spans:
        """Reserve the step after one that has yet to sample these sequences from these rows.

        It is empty unless all there will be to do is to decode them, and there is room for that.
        """
        going_on = [each for each in rows if each.emitted + 1 < each.request.max_tokens]
        runs = [(len(each.tokens), len(each.tokens) + 1) for each in going_on]
        if len(rows) < len(self._running) or not self._cache.has_room(*runs):
            return {}
        if self._waiting and len(going_on) < self._options.max_running:
            first = self._waiting[0]
            if self._cache.has_room((self._cache.reusable(first.claim), len(first.tokens))):
                return {}
        spans = {}
        for sequence, (start, stop) in zip(going_on, runs, strict=True):
            tables = self._cache.reserve(sequence.claim, start, stop)
            assert tables is not None
            spans[sequence] = Span([~rows[sequence]], start, tables, True)
        return spans

    def withdraw(self, ahead: Spans) -> None:
        for sequence, span in ahead.items():
            self._cache.withdraw(sequence.claim, span.start, span.start + len(span.tokens))

    def commit(self, sequence: Sequence, span: Span) -> None:
        sequence.computed += len(span.tokens)
        self._cache.commit(sequence.claim, span.start, sequence.computed)

    def _advance(self, sequence: Sequence, plan: Plan) -> None:
        """Give a sequence its span, preempting as many as that takes, itself at the last."""
        decoding, start = sequence.pending == 1, sequence.computed
        stop = start + (1 if decoding else min(sequence.pending, plan.budget))
        while stop > start and sequence in self._running:
            if (tables := self._cache.reserve(sequence.claim, start, stop)) is not None:
                last = stop == len(sequence.tokens)
                plan.spans[sequence] = Span(sequence.tokens[start:stop], start, tables, last)
                plan.budget -= 0 if decoding else stop - start
                return
            self._preempt_youngest(plan)

    def _preempt_youngest(self, plan: Plan) -> None:
        sequence, _ = self._running.popitem()
        plan.spans.pop(sequence, None)
        self._cache.release(sequence.claim)
        sequence.computed = 0
        self._waiting.appendleft(sequence)
        plan.events.append(Preempted(sequence.request.id))

    def _admit(self, sequence: Sequence, plan: Plan, long: Sequence | None) -> bool:
        # Once started it has been preempted, and may find its own blocks whatever it asked for.
        reuse = sequence.request.reuse or sequence.started
        cached = self._cache.reusable(sequence.claim) if reuse else 0
        if long and 2 * (len(sequence.tokens) - cached) > long.pending:
            return False
        if reuse and self._cache.keeps_every_block and _is_being_computed(sequence, cached, plan):
            return False
        self._cache.attach(sequence.claim, cached)
        owed = [(long.computed, len(long.tokens))] if long else []
        if not self._cache.has_room((cached, len(sequence.tokens)), *owed):
            self._cache.release(sequence.claim)
            return False
        if not sequence.started:
            plan.events.append(Started(sequence.request.id, cached))
        sequence.computed, sequence.started = cached, True
        self._running[sequence] = None
        return True


def _is_being_computed(sequence: Sequence, cached: int, plan: Plan) -> bool:
    """Whether the plan finishes the next block that `sequence` needs, so that it can share it."""
    end, block = cached + BLOCK_TOKENS, cached // BLOCK_TOKENS
    return end < len(sequence.tokens) and any(
        span.start < end <= span.start + len(span.tokens)
        and other.claim.key(block) == sequence.claim.key(block)
        for other, span in plan.spans.items()
    )
