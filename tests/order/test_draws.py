import numpy as np
import pytest

from jaggraph._order.draws import draws_before, draws_in_rounds


def test_systematic_draws_are_within_one_of_their_mean_and_unbiased():
    weights = np.array([0, 0.1, 2.3, 0, 0.6, 7, 0])
    counts = np.array([np.diff(draws_before(weights, 10, (n + 0.5) / 100)) for n in range(100)])
    assert (counts.sum(axis=1) == 10).all()
    assert np.abs(counts - weights).max() <= 1
    assert counts.mean(axis=0) == pytest.approx(weights)


@pytest.mark.parametrize("most", [1, 4, 3000])
def test_rounds_hold_every_copy_and_keep_those_of_one_event_apart(most):
    rng = np.random.default_rng(0)
    copies = rng.integers(most, size=200)
    lots = list(draws_in_rounds(copies, rng))
    events = np.concatenate([np.empty(0, int), *lots])
    assert all(len(lot) <= 2**16 + len(copies) for lot in lots)
    assert np.bincount(events, minlength=200).tolist() == copies.tolist()
    for half in np.array_split(events, 2):
        assert (np.abs(np.bincount(half, minlength=200) - copies / 2) <= 3).all()
