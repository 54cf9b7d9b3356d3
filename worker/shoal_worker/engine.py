"""Plan, run, record: one step of a replica. No Ray, no thread and no clock.

A device that works on its own is kept one step ahead: while sequences only decode, the next step
is started before this one's tokens are known, and takes them from the device.
"""

import logging
from dataclasses import replace

from shoal_core.errors import DeviceError
from shoal_core.messages import (
    Cancel,
    Command,
    Emitted,
    Event,
    Failed,
    Failure,
    Faulted,
    Finish,
    Token,
)
from shoal_worker.backends.interface import Draw, Program
from shoal_worker.scheduler import Scheduler, Sequence, Spans

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, program: Program, scheduler: Scheduler) -> None:
        self.program, self.scheduler = program, scheduler
        self._ahead: Spans = {}  # reserved and started; some of its sequences may have ended since

    def obey(self, command: Command) -> None:
        if isinstance(command, Cancel):
            self.scheduler.remove(command.id)
        else:
            self.scheduler.add(command)

    def step(self) -> list[Event]:
        """Advance or end at least one sequence. The scheduler must not be idle."""
        ahead, self._ahead = self._ahead, {}
        if any(map(self.scheduler.runs, ahead)):
            return self._run(ahead, started=True, look_ahead=True)
        plan = self.scheduler.plan()
        assert plan.spans, "a pool is too small for one whole sequence"
        return plan.events + self._run(plan.spans, look_ahead=self.program.runs_ahead)

    def _run(self, spans: Spans, started: bool = False, look_ahead: bool = False) -> list[Event]:
        live = {sequence: span for sequence, span in spans.items() if self.scheduler.runs(sequence)}
        sampled = (sequence for sequence, span in spans.items() if span.wants_logits)
        rows = {sequence: row for row, sequence in enumerate(sampled) if sequence in live}
        try:
            if not started:
                self.program.run(list(spans.values()))
            wait = self.program.sample([_draw(*item) for item in rows.items()])
            if look_ahead and (ahead := self.scheduler.plan_ahead(rows)):
                self._ahead = ahead
                self.program.run(list(ahead.values()))
            tokens = dict(zip(rows, wait(), strict=True))
        except DeviceError:
            raise
        except Exception as error:
            log.exception("a step of %d sequences failed", len(live))
            self.scheduler.withdraw(self._ahead)
            self._ahead = {}
            memory = isinstance(error, MemoryError)
            reason = Failure.OUT_OF_MEMORY if memory else Failure.BACKEND_ERROR
            if len(spans) == 1 and not look_ahead:
                return self._fail(next(iter(spans)), reason)
            return [Faulted(reason), *self._run_singly(live)]
        events: list[Event] = []
        for sequence, span in live.items():
            token = tokens.get(sequence)
            if span.wants_logits and token is None:
                events += self._fail(sequence, Failure.NON_FINITE)
                continue
            self.scheduler.commit(sequence, span)
            if token is not None:
                events.append(self._emit(sequence, token))
        return events

    def _run_singly(self, spans: Spans) -> list[Event]:
        """The parts of a failed step, so that only what fails by itself is lost."""
        events = []
        for sequence, span in spans.items():
            known = sequence.tokens[span.start : span.start + len(span.tokens)]
            events += self._run({sequence: replace(span, tokens=known)})
        return events

    def _fail(self, sequence: Sequence, reason: Failure) -> list[Event]:
        self.scheduler.remove(sequence.request.id)
        return [Faulted(reason), Failed(sequence.request.id, reason)]

    def _emit(self, sequence: Sequence, token: Token) -> Emitted:
        request = sequence.request
        sequence.tokens.append(token.id)
        finish: Finish | None = None
        if token.id in request.end_tokens:
            finish = "stop"
        elif sequence.emitted >= request.max_tokens:
            finish = "length"
        if finish:
            self.scheduler.remove(request.id)
        return Emitted(request.id, sequence.emitted - 1, token, finish)


def _draw(sequence: Sequence, row: int) -> Draw:
    return Draw(row, sequence.request.sampling, sequence.tokens, sequence.emitted)
