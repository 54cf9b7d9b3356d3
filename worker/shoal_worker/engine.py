"""Plan, run, record: one step of a replica. No Ray, no thread and no clock."""

import logging
import math

import numpy as np

from shoal_core.messages import Cancel, Command, Emitted, Event, Failed, Failure, Faulted, Finish
from shoal_worker.backends.interface import Floats, Program, Span
from shoal_worker.sampling import sample
from shoal_worker.scheduler import Scheduler, Sequence

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, program: Program, scheduler: Scheduler) -> None:
        self.program, self.scheduler = program, scheduler

    def obey(self, command: Command) -> None:
        if isinstance(command, Cancel):
            self.scheduler.remove(command.id)
        else:
            self.scheduler.add(command)

    def step(self) -> list[Event]:
        """Advance or end at least one sequence. The scheduler must not be idle."""
        plan = self.scheduler.plan()
        assert plan.spans, "a pool is too small for one whole sequence"
        return plan.events + self._run(plan.spans)

    def _run(self, spans: dict[Sequence, Span]) -> list[Event]:
        try:
            rows = iter(self.program.run(list(spans.values())))
        except Exception as error:
            log.exception("a step of %d sequences failed", len(spans))
            memory = isinstance(error, MemoryError)
            return self._isolate(spans, Failure.OUT_OF_MEMORY if memory else Failure.BACKEND_ERROR)
        events: list[Event] = []
        for sequence, span in spans.items():
            logits = next(rows) if span.wants_logits else None
            if logits is not None and not math.isfinite(float(logits.max()) + float(logits.min())):
                events += self._isolate({sequence: span}, Failure.NON_FINITE)
                continue
            self.scheduler.commit(sequence, span)
            if logits is not None:
                events.append(self._emit(sequence, logits))
        return events

    def _isolate(self, spans: dict[Sequence, Span], reason: Failure) -> list[Event]:
        """Run each part of a failed step alone, so that only what fails by itself is lost."""
        events: list[Event] = [Faulted(reason)]
        for sequence, span in spans.items():
            if len(spans) > 1:
                events += self._run({sequence: span})
            else:
                self.scheduler.remove(sequence.request.id)
                events.append(Failed(sequence.request.id, reason))
        return events

    def _emit(self, sequence: Sequence, logits: Floats) -> Emitted:
        request = sequence.request
        token = sample(logits, request.sampling, np.asarray(sequence.tokens), sequence.emitted)
        sequence.tokens.append(token.id)
        finish: Finish | None = None
        if token.id in request.end_tokens:
            finish = "stop"
        elif sequence.emitted >= request.max_tokens:
            finish = "length"
        if finish:
            self.scheduler.remove(request.id)
        return Emitted(request.id, sequence.emitted - 1, token, finish)
