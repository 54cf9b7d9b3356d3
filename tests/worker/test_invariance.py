"""Alone = in a crowd = chunked = cached = preempted = resumed, to a logprob's last bit."""

import random
from dataclasses import replace

import pytest

from shoal_core.messages import Preempted, Sampling, Started, Submit
from tests.support.engines import engine_for, only, run, tokens_by_id

pytestmark = pytest.mark.gpu

GREEDY = Sampling(temperature=0, top_logprobs=3)
SEEDED = Sampling(
    temperature=0.9,
    top_k=50,
    top_p=0.95,
    frequency_penalty=0.3,
    repeat_penalty=1.1,
    seed=7,
    top_logprobs=3,
)


@pytest.fixture(scope="module", params=["llama-q4_k_m-narrow", "llama-q4_k_m", "qwen3"])
def path(request, tiny):
    return tiny(request.param)


@pytest.fixture(scope="module", params=[GREEDY, SEEDED], ids=["greedy", "seeded"])
def requests(request):
    """Prompts that share a beginning, and end around the edges of blocks and of a segment."""
    rng = random.Random(0)
    shared = rng.choices(range(400), k=70)
    lengths = [1, 31, 32, 33, 64, 97, 240, 257]
    prompts = [(shared + rng.choices(range(400), k=200))[:length] for length in lengths]
    return [Submit(id, prompt, 40, request.param) for id, prompt in enumerate(prompts)]


@pytest.fixture(scope="module")
def alone(path, requests):
    engine = engine_for(path, threads=1, chunk_tokens=1024)
    cold = [replace(request, salt=bytes([request.id])) for request in requests]
    events = [event for request in cold for event in run(engine, [request])]
    assert {event.cached for event in only(Started, events)} == {0}
    return tokens_by_id(events)


def test_in_a_crowd(path, requests, alone):
    assert tokens_by_id(run(engine_for(path, threads=3), requests)) == alone


@pytest.mark.parametrize("chunk", [1, 13])
def test_chunked(path, requests, alone, chunk):
    assert tokens_by_id(run(engine_for(path, chunk_tokens=chunk), requests)) == alone


def test_cached(path, requests, alone):
    engine = engine_for(path)
    run(engine, requests)
    events = run(engine, requests)
    assert [event.cached for event in only(Started, events)] == [0, 0, 0, 32, 32, 96, 224, 256]
    assert tokens_by_id(events) == alone


def test_preempted(path, requests, alone):
    events = run(engine_for(path, ctx=300, cache_tokens=300), requests)
    assert only(Preempted, events)
    assert tokens_by_id(events) == alone


def test_resumed_on_another_worker(path, requests, alone):
    resumed = [replace(r, emitted=[token.id for token in alone[r.id][:17]]) for r in requests]
    rest = {id: tokens[17:] for id, tokens in alone.items()}
    assert tokens_by_id(run(engine_for(path), resumed)) == rest


def test_after_rewinding_and_editing_a_long_sequence(path, requests):
    engine, first = engine_for(path), requests[-1]
    run(engine, [replace(first, max_tokens=300)])
    for at in (31, 32, 33, 255, 256):
        edited = replace(first, prompt=[*first.prompt[:at], 401, *first.prompt[at + 1 :]])
        warm, cold = run(engine, [edited]), run(engine, [replace(edited, reuse=False)])
        assert [only(Started, events)[0].cached for events in (warm, cold)] == [at // 32 * 32, 0]
        assert tokens_by_id(warm) == tokens_by_id(cold)
