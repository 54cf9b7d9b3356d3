"""The real scheduler and cache, under a program that only checks what each cache slot holds.

The contract is the same for every kind of layer state: a step finds in its blocks exactly the
history that led to it, whatever was shared, evicted, preempted, cancelled or failed before.
"""

import random
from dataclasses import replace

import numpy as np
import pytest

from shoal_core.config import ModelOptions
from shoal_core.errors import DeviceError
from shoal_core.messages import (
    Cancel,
    Emitted,
    Failed,
    Failure,
    Faulted,
    Preempted,
    Sampling,
    Started,
    Submit,
)
from shoal_worker.cache.kinds import BLOCK_TOKENS, FullAttention, Recurrent, SlidingWindow
from shoal_worker.cache.paged import PagedCache
from shoal_worker.engine import Engine
from shoal_worker.sampling import sample
from shoal_worker.scheduler import Scheduler
from tests.support.engines import only, run, tokens_by_id

FULL, WINDOW, RECURRENT = FullAttention(), SlidingWindow(40), Recurrent()
VOCABULARY, GREEDY = 64, Sampling(temperature=0)
FAILS, EXHAUSTS, OVERFLOWS = 100, 101, 102  # tokens that break the step they are in


def following(history, token):
    return hash((history, token))


def expected(prompt, count):
    history, tokens = 0, list(prompt)
    for position in range(len(prompt) + count - 1):
        history = following(history, tokens[position])
        if position == len(tokens) - 1:
            tokens.append(history % VOCABULARY)
    return tokens[len(prompt) :]


class CheckingProgram:
    """A slot holds the hashes of the history before and after its token."""

    name = "checking"

    def __init__(self, flaky=lambda: False, runs_ahead=False):
        self.slots, self.steps, self.flaky, self.runs_ahead = {}, [], flaky, runs_ahead
        self.chosen, self.early_steps = {}, 0

    def run(self, spans):
        if spans[0].tokens[0] < 0:
            spans = [replace(span, tokens=[self.chosen[~span.tokens[0]]]) for span in spans]
            self.early_steps += 1
        self.steps.append([len(span.tokens) for span in spans])
        histories = [self._advance(span) for span in spans]
        if any(FAILS in span.tokens for span in spans) or (len(spans) > 1 and self.flaky()):
            raise RuntimeError("a kernel failed")
        if any(EXHAUSTS in span.tokens for span in spans):
            raise MemoryError
        logits = np.eye(VOCABULARY, dtype=np.float32)[[h % VOCABULARY for h in histories]]
        logits[[OVERFLOWS in span.tokens for span in spans], 0] = np.inf
        self.logits = logits[[span.wants_logits for span in spans]]

    def sample(self, draws):
        tokens = [sample(self.logits, draw) for draw in draws]
        self.chosen = {d.row: t.id if t else 0 for d, t in zip(draws, tokens, strict=True)}

        def wait():
            if len(draws) > 1 and self.flaky():
                raise RuntimeError("a copy failed")
            return tokens

        return wait

    def _advance(self, span):
        found = {self._read(kind, table, span.start) for kind, table in span.tables.items()}
        history = found.pop() if found else 0
        if found:
            pytest.fail("the pools disagree about the history")
        for position, token in enumerate(span.tokens, span.start):
            before, history = history, following(history, token)
            for kind, table in span.tables.items():
                self.slots[self._slot(kind, table, position)] = before, history
        return history

    def _read(self, kind, table, start):
        try:
            return self._history(kind, table, start) if start else 0
        except LookupError:  # the engine would take it for a failed step, and try again
            pytest.fail("a slot that was never written is read")

    def _history(self, kind, table, start):
        if kind == RECURRENT:
            return self.slots[kind, table[-2]][1]
        first = max(start - kind.window + 1, 0) if kind == WINDOW else 0
        chain = [self.slots[self._slot(kind, table, at)] for at in range(first, start)]
        if [after for _, after in chain[:-1]] != [before for before, _ in chain[1:]]:
            pytest.fail("a block holds another sequence's history")
        return chain[-1][1]

    @staticmethod
    def _slot(kind, table, position):
        if kind == RECURRENT:
            return kind, table[-1]
        return kind, table[position // BLOCK_TOKENS], position % BLOCK_TOKENS


def engine_with(sizes, program=None, **options):
    return Engine(
        program or CheckingProgram(), Scheduler(PagedCache(sizes), ModelOptions(**options))
    )


def prompt(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def ids(events):
    return {id: [token.id for token in tokens] for id, tokens in tokens_by_id(events).items()}


def assert_nothing_pinned(engine):
    assert not any(engine.scheduler.load.occupancy.values())


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("runs_ahead", [False, True], ids=["in step", "ahead"])
@pytest.mark.parametrize(
    "kinds",
    [[FULL], [WINDOW], [RECURRENT], [FULL, WINDOW, RECURRENT]],
    ids=lambda kinds: "+".join(kind.name for kind in kinds),
)
def test_any_mix_of_events_gives_the_undisturbed_tokens(kinds, runs_ahead, seed):
    rng = random.Random(seed)
    engine = engine_with(
        {kind: rng.choice([8, 9, 24]) for kind in kinds},
        CheckingProgram(lambda: rng.random() < 0.05, runs_ahead),
        chunk_tokens=rng.choice([7, 32, 64, 256]),
        busy_chunk_tokens=rng.choice([5, 32]),
        max_running=rng.choice([2, 64]),
    )
    stems = [prompt(160, seed=stem) for stem in range(3)]
    prompts = [
        rng.choice(stems)[: rng.randint(1, 160)] + prompt(rng.randrange(30), id) for id in range(16)
    ]
    ends = frozenset(rng.sample(range(VOCABULARY), rng.randrange(3)))
    requests = [
        Submit(id, each, rng.randint(1, 66), GREEDY, ends) for id, each in enumerate(prompts)
    ]
    arriving, cancelled, events = requests.copy(), set(), []
    while arriving or not engine.scheduler.idle:
        if arriving and (engine.scheduler.idle or rng.random() < 0.3):
            engine.obey(arriving.pop())
        events += engine.step()
        assert engine.program.steps[-1], "a step must advance something"
        if rng.random() < 0.01:
            cancelled.add(victim := rng.randrange(16))
            engine.obey(Cancel(victim))
    got = ids(events)
    for request in requests:
        want, tokens = expected(request.prompt, request.max_tokens), got.get(request.id, [])
        want = want[: next((i + 1 for i, id in enumerate(want) if id in ends), None)]
        assert tokens == (want[: len(tokens)] if request.id in cancelled else want)
    assert_nothing_pinned(engine)


def test_decoding_runs_a_step_ahead_and_never_past_the_budget():
    engine = engine_with({FULL: 16}, CheckingProgram(runs_ahead=True))
    events = run(engine, [Submit(0, prompt(9), 40, GREEDY), Submit(1, prompt(30, 1), 10, GREEDY)])
    assert ids(events) == {0: expected(prompt(9), 40), 1: expected(prompt(30, 1), 10)}
    assert engine.program.steps == [[9, 30]] + [[1, 1]] * 9 + [[1]] * 30
    assert engine.program.early_steps == 39


@pytest.mark.parametrize(("blocks", "seats"), [(16, 1), (2, 2)], ids=["no seat", "no room"])
def test_a_queue_that_cannot_move_does_not_stop_running_ahead(blocks, seats):
    engine = engine_with({FULL: blocks}, CheckingProgram(runs_ahead=True), max_running=seats)
    run(engine, [Submit(id, prompt(40, id), 20, GREEDY) for id in range(2)])
    assert engine.program.early_steps == 2 * 19


def test_a_newcomer_waits_for_one_step_that_ran_ahead_and_no_more():
    engine = engine_with({FULL: 16}, CheckingProgram(runs_ahead=True))
    engine.obey(Submit(0, prompt(9), 50, GREEDY))
    engine.step()
    engine.obey(Submit(1, prompt(5, 1), 50, GREEDY))
    assert [[event.id for event in only(Emitted, engine.step())] for _ in "12"] == [[0], [0, 1]]


def test_a_failed_device_ends_the_engine_and_not_its_requests():
    def lost():
        raise DeviceError("an illegal memory access")

    engine = engine_with({FULL: 16}, CheckingProgram(lost))
    with pytest.raises(DeviceError):
        run(engine, [Submit(id, prompt(9, id), 5, GREEDY) for id in range(2)])
    assert engine.scheduler.load.running == 2


def test_a_model_without_state_needs_no_pool():
    engine = engine_with({})
    events = run(engine, [Submit(id, prompt(70), 1, GREEDY) for id in range(3)])
    assert ids(events) == dict.fromkeys(range(3), expected(prompt(70), 1))
    assert engine.program.steps == [[70, 70, 70]]


def test_each_kind_lowers_the_reusable_length_until_all_agree():
    engine = engine_with({FULL: 32, RECURRENT: 32}, chunk_tokens=64)
    run(engine, [Submit(0, prompt(200), 1, GREEDY)])  # snapshots at 64, 128 and 192
    events = run(engine, [Submit(1, [*prompt(170), 63, 63, 63, *prompt(60)], 1, GREEDY)])
    assert only(Started, events) == [Started(1, 128)]


def test_a_window_pins_only_what_it_can_see():
    engine = engine_with({WINDOW: 32}, chunk_tokens=50)
    engine.obey(Submit(0, prompt(500), 200, GREEDY))
    pinned = set()
    while not engine.scheduler.idle:
        engine.step()
        pinned.add(engine.scheduler.load.occupancy["window"] * 32)
    assert max(pinned) == 3  # 39 earlier positions lie in at most three blocks


def test_all_requests_finish_in_a_pool_far_too_small_for_them():
    engine = engine_with({FULL: 1024 // BLOCK_TOKENS})
    events = run(engine, [Submit(id, prompt(200, id), 200, GREEDY) for id in range(16)])
    assert only(Preempted, events)
    assert ids(events) == {id: expected(prompt(200, id), 200) for id in range(16)}


def test_a_stream_that_runs_ahead_does_not_stall_a_long_prompt():
    engine = engine_with({FULL: 64}, CheckingProgram(runs_ahead=True))
    run(engine, [Submit(0, prompt(5), 100, GREEDY), Submit(1, prompt(891, 1), 1, GREEDY)])
    assert engine.program.steps[:12] == [[5, 251], *[[1, 64]] * 10, [1]]


def test_a_lone_sequence_survives_the_failure_of_a_step_that_ran_ahead():
    program, failures = CheckingProgram(runs_ahead=True), [RuntimeError("a launch failed")]

    def run_or_fail(spans, start=program.run):
        if len(program.steps) == 3 and failures:
            raise failures.pop()
        start(spans)

    program.run, engine = run_or_fail, engine_with({FULL: 4}, program)
    events = run(engine, [Submit(0, prompt(30), 9, GREEDY)])
    assert only(Faulted, events) == [Faulted(Failure.BACKEND_ERROR)]
    assert ids(events) == {0: expected(prompt(30), 9)}
    assert_nothing_pinned(engine)


def test_a_long_prompt_does_not_stall_a_running_stream():
    engine = engine_with({FULL: 64})
    engine.obey(Submit(0, prompt(5), 100, GREEDY))
    engine.step()
    engine.obey(Submit(1, prompt(1000, 1), 1, GREEDY))
    for _ in range(15):
        assert [event.id for event in only(Emitted, engine.step())] == [0]
        assert engine.program.steps[-1] == [1, 64]


def test_a_short_prompt_passes_a_long_one_and_its_equal_does_not():
    engine = engine_with({FULL: 256})
    for id, length in enumerate([2000, 200, 2000]):
        engine.obey(Submit(id, prompt(length, id), 1, GREEDY))
    assert [event.id for event in only(Emitted, run(engine, []))] == [1, 0, 2]
    assert engine.program.steps[:4] == [[256], [128, 128], [72, 184], [256]]


def test_requests_that_arrive_together_compute_their_common_prefix_once():
    engine = engine_with({FULL: 64})
    run(engine, [Submit(id, [*prompt(96), id], 1, GREEDY) for id in range(8)])
    assert sum(map(sum, engine.program.steps)) == 96 + 8


def test_the_cache_is_not_shared_between_salts_nor_used_when_declined():
    engine, request = engine_with({FULL: 64}), Submit(0, prompt(100), 1, GREEDY, salt=b"a")
    again = [request, request, replace(request, salt=b"b"), replace(request, reuse=False)]
    assert [only(Started, run(engine, [each]))[0].cached for each in again] == [0, 96, 0, 0]


def test_eviction_takes_the_end_of_the_oldest_prefix_first():
    engine = engine_with({FULL: 6})
    for seed, length in (1, 129), (2, 97):
        run(engine, [Submit(0, prompt(length, seed), 1, GREEDY)])
    assert only(Started, run(engine, [Submit(0, prompt(129, 1), 1, GREEDY)])) == [Started(0, 64)]


def test_an_end_token_stops_a_sequence():
    tokens = expected(prompt(9), 5)
    request = Submit(0, prompt(9), 50, GREEDY, end_tokens=frozenset(tokens[-1:]))
    emitted = only(Emitted, run(engine_with({FULL: 4}), [request]))
    assert [event.finish for event in emitted] == [None] * tokens.index(tokens[-1]) + ["stop"]


@pytest.mark.parametrize(
    ("poison", "reason"),
    [
        (FAILS, Failure.BACKEND_ERROR),
        (EXHAUSTS, Failure.OUT_OF_MEMORY),
        (OVERFLOWS, Failure.NON_FINITE),
    ],
)
@pytest.mark.parametrize("runs_ahead", [False, True])
def test_a_failed_step_fails_only_its_cause_and_publishes_nothing(poison, reason, runs_ahead):
    engine = engine_with({FULL: 16}, CheckingProgram(runs_ahead=runs_ahead))
    bad = Submit(1, [*prompt(70, 1), poison], 5, GREEDY)
    events = run(engine, [Submit(0, prompt(40), 5, GREEDY), bad, Submit(2, prompt(9), 5, GREEDY)])
    assert only(Failed, events) == [Failed(1, reason)]
    assert set(only(Faulted, events)) == {Faulted(reason)}
    assert ids(events) == {0: expected(prompt(40), 5), 2: expected(prompt(9), 5)}
    assert_nothing_pinned(engine)
    assert only(Started, run(engine, [replace(bad, prompt=prompt(70, 1))])) == [Started(1, 0)]
