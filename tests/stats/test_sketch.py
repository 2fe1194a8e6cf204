import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from varkit.stats import sketch
from varkit.stats.jackknife import cross_sums, interval, pair_totals
from varkit.stats.sketch import Sketch, sketch_errors


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([1, 7, 900, 40_000, 70_001]), min_size=1, max_size=4), st.integers(0, 99))
def test_pieces_add_up_and_small_blocks_lose_nothing(sizes, seed):
    rng, edges = np.random.default_rng(seed), np.cumsum([0, *sizes])
    made, x = Sketch(tuple(map(slice, edges, edges[1:])), seed), rng.normal(size=(2, edges[-1]))
    whole, cuts = made(x), np.sort(rng.integers(edges[-1], size=3))
    pieces = zip([0, *cuts], np.split(x, cuts, axis=1), strict=True)
    np.testing.assert_allclose(
        pickle.loads(pickle.dumps(made)).of_pieces(pieces, (2,), float), whole, atol=1e-12
    )
    assert whole.shape[1] == made.size <= 2 * sketch.BUCKETS
    for block, part, size in zip(made.blocks, made.parts, sizes, strict=True):
        if size < sketch.FEWEST_BUCKETS:
            assert whole[0, part] @ whole[1, part] == pytest.approx(x[0, block] @ x[1, block])


@pytest.mark.parametrize("tails", [1, 3])
def test_products_are_unbiased_and_their_intervals_hold_the_sketchs_error(monkeypatch, tails):
    """The groups have no noise, so the sketch's is all that an interval can have."""
    monkeypatch.setattr(sketch, "BUCKETS", 0)
    a, b = np.random.default_rng(0).normal(size=(2, 8000)) ** tails
    b, present = a + b, np.arange(40) != 3
    pairs, truth, found = pair_totals(cross_sums(*[present[:, None] * 1.0] * 2)), a @ b, []
    for seed in range(300):
        x, y = present[:, None] * Sketch((slice(0, 8000),), seed)(np.array([a, b]))[:, None]
        cross = cross_sums(x, y)
        bare, full = (interval(pair_totals(c) / pairs) for c in (cross, cross + sketch_errors(x, y, present)))
        assert full.value == pytest.approx(bare.value) and bare.se < 1e-6 * truth
        found.append(np.asarray(full))
    value, se, low, high = np.transpose(found)
    assert abs(value.mean() - truth) < 4 * value.std() / len(value) ** 0.5
    assert np.mean(se**2) == pytest.approx(value.var(), rel=4 * (2 / len(value)) ** 0.5)
    assert np.mean((low < truth) & (truth < high)) > 0.95 - 3 * (0.95 * 0.05 / len(value)) ** 0.5
