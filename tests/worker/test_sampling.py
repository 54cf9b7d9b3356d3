import math
from collections import Counter

import numpy as np
import pytest

from shoal_core.messages import Sampling
from shoal_worker.backends.interface import Draw
from shoal_worker.sampling import sample

# Far apart, so that the draw crosses its buckets.
CHANCES = {1500: 0.4, 3: 0.3, 700: 0.2, 701: 0.06, 1999: 0.04}
LOGITS = np.full(2000, -80, np.float32)
LOGITS[list(CHANCES)] = np.log(list(CHANCES.values()))


def pick(logits=LOGITS, tokens=(0,), emitted=0, **settings):
    return sample(np.array([logits], np.float32), Draw(0, Sampling(**settings), tokens, emitted))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, {id: chance**2 for id, chance in CHANCES.items()}),
        ({"top_k": 2}, {1500: 4, 3: 3}),
        ({"top_k": 5000}, CHANCES),
        ({"top_p": 0.75}, {1500: 4, 3: 3, 700: 2}),
        ({"top_k": 3, "top_p": 0.75}, {1500: 4, 3: 3}),
        ({"min_p": 0.12}, {1500: 40, 3: 30, 700: 20, 701: 6}),
        ({"top_p": 0.95, "min_p": 0.6}, {1500: 4, 3: 3}),
        ({"logit_bias": {1500: -math.inf, 701: math.log(5)}}, {3: 30, 700: 20, 701: 30, 1999: 4}),
    ],
)
def test_draws_follow_the_filtered_distribution(settings, weights):
    draws = 3000
    seen = Counter(pick(seed=seed, **settings).id for seed in range(draws))
    assert seen.keys() == weights.keys()
    for id, weight in weights.items():
        chance = weight / sum(weights.values())
        assert abs(seen[id] - draws * chance) < 4 * math.sqrt(draws * chance * (1 - chance))


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0}, {"temperature": 1e-40}, {"top_p": 1e-9}, {"top_p": 0}, {"top_k": 1}],
)
def test_extreme_settings_are_greedy_and_a_tie_goes_to_the_lower_id(settings):
    assert {pick([1, 5, 4.99, 5], seed=seed, **settings).id for seed in range(50)} == {1}


def test_a_draw_depends_on_seed_choice_and_index_and_on_nothing_else():
    def draws(**settings):
        return [pick(np.zeros(9999), emitted=index, **settings).id for index in range(20)]

    assert draws(seed=1) == draws(seed=1, tokens=[5, 6])
    assert len({*draws(seed=1), *draws(seed=2), *draws(seed=1, choice=1)}) > 55


@pytest.mark.parametrize(
    ("settings", "emitted", "winner"),
    [
        ({"presence_penalty": 1.5}, 0, 0),  # the prompt does not count
        ({"presence_penalty": 0.9}, 3, 0),
        ({"presence_penalty": 1.1}, 3, 2),
        ({"frequency_penalty": 0.4}, 3, 0),
        ({"frequency_penalty": 0.6}, 3, 2),
        ({"repeat_penalty": 1.3}, 0, 0),  # here it does, and once for each token
        ({"repeat_penalty": 1.4}, 0, 2),
        ({"repeat_penalty": 1.4, "repeat_last_n": 1}, 0, 0),
        ({"repeat_penalty": 1.4, "repeat_last_n": 0}, 0, 0),
        ({"repeat_penalty": 1.4, "repeat_last_n": -1}, 0, 2),
    ],
)
def test_penalties(settings, emitted, winner):
    assert pick([4, 0, 3], [0, 0, 1], emitted, temperature=0, **settings).id == winner


def test_a_repeat_penalty_lowers_a_negative_logit_too():
    assert pick([-1, -1.2], [0], temperature=0, repeat_penalty=1.3).id == 1


def test_log_probabilities_are_taken_before_temperature_and_bias():
    token = pick(temperature=0.1, logit_bias={701: 50}, top_logprobs=2)
    assert (token.id, token.logprob) == (701, pytest.approx(math.log(0.06)))
    assert [id for id, _ in token.top] == [1500, 3]
    assert [math.exp(logprob) for _, logprob in token.top] == pytest.approx([0.4, 0.3])
