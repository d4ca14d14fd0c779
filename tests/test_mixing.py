from collections import Counter

import numpy as np
import pytest
import torch

from rawloop import UsageError, mixed_rows, step_batches, step_rows


def stream(count, batch_size=10, **options):
    return [
        row for step in range(count // batch_size) for row in mixed_rows(step, batch_size=batch_size, seed=1, **options)
    ]


@pytest.mark.parametrize("seed", range(10))
def test_any_thousand_rows_are_within_a_percent_of_the_weights_and_no_row_repeats_early(seed):
    random = np.random.RandomState(seed)
    count = random.randint(1, 12)
    sizes, weights = random.randint(1, 400, count).tolist(), random.uniform(0.01, 3, count).tolist()
    rows = np.array(stream(3000, sizes=sizes, weights=weights))
    sources = np.searchsorted(np.cumsum(sizes), rows, side="right")
    for start in (0, 777, 2000):
        shares = np.bincount(sources[start : start + 1000], minlength=count) / 1000
        np.testing.assert_allclose(shares, np.array(weights) / sum(weights), atol=0.004)
    for source, size in enumerate(sizes):
        assert len(set(first_pass := rows[sources == source][:size])) == len(first_pass)


def test_the_mix_is_a_function_of_the_position():
    options = {"sizes": [5, 50, 7], "weights": [1, 2, 0.5]}
    assert stream(210, 7, **options) == stream(210, 30, **options)
    assert Counter(row < 5 for row in mixed_rows(10**8, batch_size=70, seed=0, **options))[True] == 20


def test_without_weights_sources_are_shuffled_as_one():
    assert mixed_rows(3, sizes=[4, 9], batch_size=5, seed=2) == step_rows(3, size=13, batch_size=5, seed=2)


def test_any_loop_can_take_its_rows_from_a_mix():
    def rows_of(step):
        return mixed_rows(step, sizes=[2, 98], weights=[1, 1], batch_size=4, seed=0)

    options = {"batch_size": 4, "max_rows": 4, "seed": 0, "rank": 0, "world": 1, "device": torch.device("cpu")}
    for _, _, (batch,) in step_batches(np.ones(100), lambda rows: {"rows": rows}, range(3), rows_of=rows_of, **options):
        assert sorted(batch["rows"])[:2] == [0, 1]


@pytest.mark.parametrize(
    ("sizes", "weights"), [([3, 0], None), ([], None), ([3, 3], [1]), ([3, 3], [1, 0]), ([3], [np.nan])]
)
def test_an_empty_source_or_a_bad_weight_is_an_error(sizes, weights):
    with pytest.raises(UsageError):
        mixed_rows(0, sizes=sizes, weights=weights, batch_size=2, seed=0)
