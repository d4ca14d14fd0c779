"""Flat batches, and attention within each of their rows."""

from dataclasses import replace

import pytest
import torch

from rawloop import UsageError, pack, sum_by_row
from rawloop.attention import RowLayout, attend_by_row
from rawloop.packing import pack_aligned

LENGTHS = [3, 1, 70, 150, 9, 60, 60, 2]  # some share a group, and one is longer than any group


def flat(lengths):
    return pack_aligned([[0] * length for length in lengths], [[]] * len(lengths), range(len(lengths)))


def test_each_position_predicts_the_next_token_and_untrained_ends_are_left_out():
    data = {"input_ids": [[5, 6, 7, 8, 9], [1], [3, 4, 2]], "labels": [[-100, -100, 7, 8, -100], [1], [3, 4, 2]]}
    batch = pack(data, [2, 1, 0])
    assert (batch.rows, batch.lengths) == ([2, 1, 0], [2, 1, 3])
    assert batch.input_ids.tolist() == [3, 4, 1, 5, 6, 7] and batch.position_ids.tolist() == [0, 1, 0, 0, 1, 2]
    assert batch.targets.tolist() == [4, 2, 7, 8] and batch.target_positions.tolist() == [0, 1, 4, 5]
    assert sum_by_row(torch.tensor([1.0, 2, 4, 8]), batch).tolist() == [3, 0, 12]
    assert batch.pad(batch.input_ids, -1).tolist() == [[3, 4, -1], [1, -1, -1], [5, 6, 7]]


def test_a_filler_has_a_token_but_no_row_and_no_target():
    batch = pack({}, [])
    assert (len(batch.input_ids), len(batch.rows), len(batch.targets)) == (1, 0, 0)
    with pytest.raises(UsageError, match="Row 0 has 2 input_ids and 1 labels"):
        pack({"input_ids": [[1, 2]], "labels": [[2]]}, [0])


def by_the_book(query, key, value, query_lengths, key_lengths, causal, window=None, softcap=None):
    outputs = []
    key, value = (tensor.repeat_interleave(2, dim=1).split(key_lengths, dim=2) for tensor in (key, value))
    for q, k, v in zip(query.split(query_lengths, dim=2), key, value, strict=True):
        scores = q @ k.mT * 0.3
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        distance = torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] - torch.arange(k.shape[2])
        if causal:
            scores = scores.masked_fill((distance < 0) | (distance >= (window or 10**6)), -torch.inf)
        outputs.append(scores.softmax(-1) @ v)
    return torch.cat(outputs, dim=2).transpose(1, 2)


@pytest.mark.parametrize(
    ("extra_keys", "options"),
    [
        (0, {"causal": True}),
        (0, {"causal": False}),
        (0, {"causal": True, "window": 65}),
        (0, {"causal": True, "softcap": 0.5}),
        (0, {"causal": True, "dropout": 1e-9}),  # too little to drop anything, but it takes the other path
        (5, {"causal": False}),  # cross-attention
        (5, {"causal": True, "window": 8}),  # rows that go on from a prefix
    ],
)
def test_outputs_and_gradients_equal_those_of_each_row_alone(extra_keys, options):
    torch.manual_seed(0)
    key_lengths = [length + extra_keys for length in LENGTHS]
    query = torch.randn(1, 4, sum(LENGTHS), 8, dtype=torch.float64, requires_grad=True)
    key, value = (torch.randn(1, 2, sum(key_lengths), 8, dtype=torch.float64, requires_grad=True) for _ in range(2))
    queries = flat(LENGTHS)
    layout = RowLayout(replace(queries, position_ids=queries.position_ids + extra_keys), flat(key_lengths))
    assert 1 in layout.row_counts and max(layout.row_counts) > 1
    ours = attend_by_row(query, key, value, layout, scale=0.3, **options)
    options = {name: option for name, option in options.items() if name != "dropout"}
    theirs = by_the_book(query, key, value, LENGTHS, key_lengths, **options)
    torch.testing.assert_close(ours, theirs)
    direction = torch.randn_like(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(out, [query, key, value], direction) for out in (ours, theirs)))


def test_long_rows_need_no_mask():
    assert flat([2048] * 7 + [2047]).layout.group_masks(True, None, torch.float32) == [None] * 8


def test_a_row_with_branches_is_also_its_paths_from_the_start_to_each_end():
    # 1 2 3 4, then 5 6 after 1 2, then 7 8 after 1 2 5.
    tokens = [1, 2, 3, 4, 5, 6, 7, 8]
    data = {"input_ids": [[9, 9, 9], tokens], "labels": [[9, 9, 9], tokens], "branches": [[], [4, 2, 6, 3]]}
    batch = pack(data, [0, 1])
    assert batch.position_ids.tolist() == [0, 1, 0, 1, 2, 3, 2, 3, 3] and batch.targets.tolist() == [
        9,
        9,
        2,
        3,
        4,
        6,
        8,
    ]
    assert batch.pad(batch.input_ids).tolist() == [[9, 9, 0, 0], [1, 2, 3, 4], [1, 2, 5, 6], [1, 2, 5, 7]]
    assert torch.equal(batch.pad(batch.input_ids).flatten()[batch.padded_index()], batch.input_ids)
    (mask,) = batch.layout.group_masks(True, None, torch.float32)
    assert [batch.input_ids[batch.layout.key_index][row == 0].tolist() for row in mask[-4:]] == [
        [1, 2, 3, 4],
        [1, 2, 5],
        [1, 2, 5, 6],
        [1, 2, 5, 7],
    ]
