import numpy as np
import pytest
from helpers import within
from scipy.stats import binom, norm

from certmark.stats import stopping
from certmark.stats.stopping import CertifyRule, PredictRule, Votes

TARGETS = norm.cdf([1, 2, 3]).tolist()


def play(sampling, probabilities, random):
    try:
        wanted = next(sampling)
        while True:
            wanted = sampling.send(
                Votes(dict(enumerate(random.multinomial(wanted, probabilities).tolist())))
            )
    except StopIteration as done:
        return done.value


def test_settled_hopeless_and_wrong_images_stop_early():
    rule, random = CertifyRule(100_000, 0.001, 0.5, TARGETS), np.random.default_rng(0)
    settled = play(rule.sample(0), [1, 0], random)
    assert settled.probability >= TARGETS[-1] and settled.draws < 10_000
    hopeless = play(rule.sample(0), [0.7, 0.3], random)
    assert hopeless.prediction == 0 and hopeless.draws < 1500
    wrong = play(rule.sample(1), [1, 0], random)
    assert wrong.prediction == 0 and wrong.draws < 100


def test_stopping_early_gives_up_under_a_point_for_a_tenth_of_the_draws():
    random, rule = np.random.default_rng(0), CertifyRule(100_000, 0.001, 0.5, TARGETS)
    chances = norm.cdf(random.uniform(-1, 5, 3000))
    verdicts = [play(rule.sample(0), [p, 1 - p], random) for p in chances]
    for target in TARGETS:
        fixed = binom.sf(binom.isf(0.001, 100_000, target), 100_000, chances).mean()
        ours = np.mean([v.prediction == 0 and v.probability >= target for v in verdicts])
        assert fixed - ours <= 0.01
    assert np.mean([v.draws for v in verdicts]) < 10_000


@pytest.mark.parametrize("draws", [2, 11, 33, 100, 1001])
def test_no_image_takes_more_than_its_draws(draws):
    random = np.random.default_rng(0)
    for rule in CertifyRule(draws, 0.2, 0.5).sample(None), PredictRule(draws, 0.2).sample():
        assert play(rule, [0.55, 0.45], random).draws <= draws


def wrong_predictions(trials=3000):
    random, rule = np.random.default_rng(0), PredictRule(1000, 0.05)
    chances = [0.2002, *[0.19995] * 4]
    return sum(
        play(rule.sample(), chances, random).prediction not in (None, 0) for _ in range(trials)
    )


def test_a_near_tie_is_rarely_given_to_the_wrong_class():
    assert within(wrong_predictions(), 3000, 0.05)


def test_the_check_notices_a_prediction_without_a_test(monkeypatch):
    monkeypatch.setattr(stopping, "upper_tail", lambda votes, draws, p: float(votes <= p * draws))
    assert not within(wrong_predictions(), 3000, 0.05)
