"""The sampler on the device against the one in NumPy, which `test_sampling.py` holds to theory."""

import math

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from shoal_core.messages import Sampling
from shoal_core.modelfile import Tensor
from shoal_worker.backends.interface import Capacity, Draw, Span
from shoal_worker.cache.kinds import FullAttention
from shoal_worker.sampling import sample
from tests.support import backends

pytestmark = [pytest.mark.gpu, pytest.mark.interpreted]

SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "top_logprobs": 20, "repeat_penalty": 1.7, "repeat_last_n": -1},
    {},
    {"temperature": 0.01},
    {"temperature": 100, "top_logprobs": 0},
    {"top_k": 1},
    {"top_k": 40, "top_logprobs": 1},
    {"top_k": 5000},
    {"top_k": 2**31 - 1},
    {"top_p": 0},
    {"top_p": 0.5},
    {"top_p": 0.98, "temperature": 1.5},
    {"min_p": 0.02},
    {"min_p": 1},
    {"top_k": 50, "top_p": 0.9, "min_p": 0.05, "temperature": 0.7},
    {"presence_penalty": 2, "frequency_penalty": -0.5, "repeat_penalty": 0.5, "top_k": 9},
    {"logit_bias": {0: 100, 1: 99.5, 2: -100}, "top_logprobs": 3},
]


@pytest.fixture
def sampler(request, tmp_path):
    """A function from draws to tokens, for given rows of logits."""

    def load(logits):
        logits.tofile(path := tmp_path / "logits")
        table, rows = Tensor("test", Type.F32, logits.shape, path, 0, logits.nbytes), len(logits)
        capacity = Capacity(32, 32, 32, {FullAttention(): 1})
        backend = backends.cuda(request.config)
        program = backend.load(lambda ops: ops.outputs(ops.embed(table)), capacity)
        program.run([Span([row], 0, {FullAttention(): [0]}, True) for row in range(rows)])
        return lambda draws: program.sample(draws)()

    return load


def assert_same(tokens, logits, draws):
    for token, draw in zip(tokens, draws, strict=True):
        want = sample(logits, draw)
        assert token.id == want.id, draw.settings
        assert [id for id, _ in token.top] == [id for id, _ in want.top]
        assert dict(token.top) == pytest.approx(dict(want.top), abs=1e-5)
        assert token.logprob == pytest.approx(want.logprob, abs=1e-5)


@pytest.mark.parametrize("size", [11, 9216])
@pytest.mark.parametrize("shape", ["peaked", "flat", "tied"])
def test_the_same_draws_give_the_same_tokens(sampler, shape, size):
    rng = np.random.default_rng(size)
    logits = rng.standard_normal((3, size), np.float32) * (0.1 if shape == "flat" else 3)
    logits = logits.round() if shape == "tied" else logits  # which has both zeros, too
    seen = [*logits.argmax(1).tolist() * 2, *rng.integers(size, size=70).tolist()]
    draws = [
        Draw(seed % 3, Sampling(seed=seed, **settings), seen, 73)
        for seed, settings in enumerate(SETTINGS)
    ]
    assert_same(sampler(logits)(draws), logits, draws)


def test_a_token_does_not_depend_on_the_other_draws(sampler):
    logits = np.random.default_rng(0).standard_normal((1, 600), np.float32)
    draws = [Draw(0, Sampling(**settings), [1, 2], 1) for settings in SETTINGS[::3]]
    tokens = sampler(logits)
    assert [tokens([draw])[0] for draw in draws] == tokens(draws)


@pytest.mark.parametrize("settings", [{}, {"top_k": 5}, {"top_p": 0.999}, {"temperature": 0}])
def test_banned_tokens_are_never_drawn(sampler, settings):
    logits = np.random.default_rng(0).standard_normal((1, 600), np.float32)
    bias = dict.fromkeys(set(range(600)) - {17, 599}, -math.inf)
    draws = [Draw(0, Sampling(seed=s, logit_bias=bias, **settings), [0], 0) for s in range(6)]
    tokens = sampler(logits)(draws)
    assert {token.id for token in tokens} <= {17, 599}
    assert_same(tokens, logits, draws)


def test_more_edits_than_one_copy_holds_all_count(sampler, monkeypatch):
    monkeypatch.setattr("shoal_worker.backends.cuda.sampler._EDITS", 64)
    logits = np.arange(100, dtype=np.float32)[None]
    banned = [dict.fromkeys(range(100 - count, 100), -math.inf) for count in (50, 70, 99)]
    draws = [Draw(0, Sampling(temperature=0, logit_bias=bias), [0], 0) for bias in banned]
    assert [token.id for token in sampler(logits)(draws)] == [49, 29, 0]


@pytest.mark.parametrize("settings", [{}, {"top_logprobs": 2, "logit_bias": {7: -math.inf}}])
def test_a_row_that_is_not_finite_gives_no_token_and_spoils_no_other(sampler, settings):
    logits = np.random.default_rng(0).standard_normal((4, 600), np.float32)
    logits[:3, 7] = np.nan, np.inf, -np.inf
    draws = [Draw(row, Sampling(**settings), [0], 0) for row in range(4)]
    *broken, token = sampler(logits)(draws)
    assert broken == [None] * 3
    assert_same([token], logits, draws[3:])
