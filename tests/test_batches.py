import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch

from rawloop import seed_step, step_batches, step_rows
from rawloop.cutting import CPU_CALL_COST_IN_TOKENS, cut_step, eval_rows

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.mark.parametrize("seed", range(40))
def test_steps_walk_through_whole_epochs_whatever_the_batch_size(seed):
    draw = random.Random(seed)
    size, batch_size = draw.randint(1, 60), draw.randint(1, 90)
    steps = range(3 * size // batch_size + 1)
    stream = [row for step in steps for row in step_rows(step, size=size, batch_size=batch_size, seed=seed)]
    assert stream == step_rows(0, size=size, batch_size=len(stream), seed=seed)
    epochs = [stream[start : start + size] for start in (0, size, 2 * size)]
    assert all(sorted(epoch) == list(range(size)) for epoch in epochs)
    assert size < 10 or epochs[0] != epochs[1]


def test_the_order_of_rows_is_fixed_for_good():
    """Saved runs depend on it. The reference is NumPy's frozen generator, used directly."""
    epoch = 10**7 * 4 // 10
    expected = np.random.RandomState([42, epoch]).permutation(10)[:4].tolist()
    assert step_rows(10**7, size=10, batch_size=4, seed=42) == expected


@pytest.mark.parametrize("seed", range(100))
def test_every_cut_covers_the_step_once_with_equally_many_calls_on_each_rank(seed):
    draw = random.Random(seed)
    lengths = np.array([draw.choice([1, 5, 40, 600]) for _ in range(50)])
    rows = draw.choices(range(50), k=draw.randint(1, 40))
    options = {"world": draw.randint(1, 9), "max_rows": draw.randint(1, 12), "packed": draw.random() < 0.6}
    options |= {"device": draw.choice([CPU, GPU]), "max_tokens": draw.choice([None, 3, 50, 700, 2000])}
    options["tokens"] = draw.choice([None, [[draw.randint(0, 2)] * length for length in lengths]])
    cuts = [cut_step(rows, lengths, rank=rank, **options) for rank in range(options["world"])]
    assert len({len(cut) for cut in cuts}) == 1
    assert Counter(row for cut in cuts for piece in cut for row in piece) == Counter(rows)
    assert max(len(piece) for cut in cuts for piece in cut) <= options["max_rows"]
    for piece in (piece for cut in cuts for piece in cut if len(piece) > 1):
        size = lengths[piece].sum() if options["packed"] else lengths[piece].max() * len(piece)
        assert size <= (options["max_tokens"] or size)


def every_cut(lengths, world, **options):
    options = {"max_rows": 10**9, "packed": True, "device": GPU} | options
    rows = [*range(len(lengths))]
    return [cut_step(rows, np.array(lengths), rank=rank, world=world, **options) for rank in range(world)]


def test_ranks_are_balanced_by_tokens_and_by_attention():
    lengths = np.array([900, 500, 400, 300, 300, 200, 100, 100])
    assert [lengths[piece].sum() for (piece,) in every_cut(lengths, 2)] == [1400, 1400]
    # The long row has a third of the tokens and half of the work.
    assert every_cut([16384] + [64] * 512, 2)[0][0][0] == 0 and len(every_cut([16384] + [64] * 512, 2)[0][0]) < 4


@pytest.mark.parametrize("packed", [True, False])
def test_a_ceiling_on_tokens_is_filled_and_a_longer_row_runs_alone(packed):
    (cut,) = every_cut([500] + [25] * 12, 1, max_tokens=100, packed=packed)
    assert [0] in cut and sorted(map(len, cut)) == [1, 4, 4, 4]
    batches = eval_rows(np.array([500] + [25] * 6), max_rows=5, max_tokens=100, rank=0, world=1)
    assert batches == [[0], [1, 2, 3, 4], [5, 6]]


@pytest.mark.parametrize("world", [1, 2, 4])
def test_rows_that_start_alike_are_cut_into_the_same_micro_batch(world):
    draw = random.Random(0)
    starts = draw.sample([*range(4)] * 4, 16)
    tokens = [[start] * 100 + [draw.randint(5, 50) for _ in range(draw.randint(1, 20))] for start in starts]
    cuts = every_cut([*map(len, tokens)], world, max_rows=4, tokens=tokens)
    assert [len({starts[row] for row in piece}) for cut in cuts for piece in cut] == [1] * 4


def test_a_cpu_gets_the_cheapest_cut_and_a_gpu_the_fewest_calls():
    lengths = np.array([900, 850, 300, 280, 270, 20, 15, 10])
    rows, options = list(range(8)), {"rank": 0, "world": 1, "max_rows": 8, "packed": False}

    def cost(pieces):
        return sum(CPU_CALL_COST_IN_TOKENS + len(piece) * lengths[piece].max() for piece in pieces)

    every_cut = [np.split(rows, at) for count in range(8) for at in itertools.combinations(range(1, 8), count)]
    assert cost(cut_step(rows, lengths, device=CPU, **options)) == min(map(cost, every_cut)) < cost([rows])
    assert cut_step(rows, lengths, device=GPU, **options) == [rows]


@pytest.mark.parametrize(("size", "world"), [(1, 3), (10, 1), (10, 3), (12, 2), (13, 4)])
def test_evaluation_sees_each_row_once_in_the_same_batches_on_any_number_of_ranks(size, world):
    lengths = np.arange(size) % 5
    shares = [eval_rows(lengths, max_rows=3, rank=rank, world=world) for rank in range(world)]
    batches = sorted(batch for share in shares for batch in share if batch)
    assert len({len(share) for share in shares}) == 1
    assert sorted(row for batch in batches for row in batch) == list(range(size))
    assert batches == sorted(eval_rows(lengths, max_rows=3, rank=0, world=1))


def test_worker_threads_change_nothing():
    options = {"batch_size": 5, "max_rows": 2, "seed": 1, "rank": 1, "world": 2, "device": CPU}
    alone, helped = (
        list(step_batches(np.arange(11), lambda rows: {"rows": rows}, range(3, 12), workers=workers, **options))
        for workers in (0, 3)
    )
    assert alone == helped
    assert [step for step, _, _ in alone] == list(range(3, 12))


def test_random_numbers_depend_on_seed_step_and_rank_only():
    def draw(*key):
        seed_step(*key)
        return torch.rand(1).item(), np.random.rand(), random.random()

    assert draw(1, 2, 0) == draw(1, 2, 0)
    assert len({draw(*key) for key in itertools.product(range(3), repeat=3)}) == 27
