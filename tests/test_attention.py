"""The flash kernel's inputs, and attention over long rows."""

import pytest
import torch
from flash_on_cpu import use_plain_flash

import rawloop as rl
from rawloop import attention, flash


def attention_inputs(device="cpu"):
    batch = rl.pack_continuations([[1] * 6, [1] * 3], [[[2] * 5, [3] * 3], [[4] * 9]], [0, 1])
    batch = batch.to(device).tree.tokens
    tensors = [torch.randn(1, heads, len(batch.input_ids), 16).to(device, torch.bfloat16) for heads in (4, 2, 2)]
    return *tensors, batch.layout


@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 4), (False, None)])
def test_the_flash_path_hands_the_kernel_the_right_rows_and_builds_no_mask(causal, window, monkeypatch):
    *tensors, layout = attention_inputs()
    expected = attention.attend_by_row(*tensors, layout, causal=causal, window=window, scale=0.3)
    use_plain_flash(monkeypatch)
    layout = attention_inputs()[-1]  # a layout chooses its kernel when it is made
    actual = attention.attend_by_row(*tensors, layout, causal=causal, window=window, scale=0.3)
    assert not layout.masks
    torch.testing.assert_close(actual, expected, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("kernel", ["flash", "groups"])
@pytest.mark.parametrize(("prefix", "window"), [(0, None), (0, 5), (9, None), (150, 30), (150, None)])
def test_sinks_and_their_gradient_equal_the_formula(prefix, window, kernel, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_TOKENS", 16)
    calls = use_plain_flash(monkeypatch) if kernel == "flash" else []
    places, dtype = torch.arange(prefix + 70), torch.float16 if kernel == "flash" else torch.float32
    sides = [attention.Segments([len(part)], 0 * part, part) for part in (places[prefix:], places)]
    shapes = (1, 4, 70, 8), (1, 2, len(places), 8), (1, 2, len(places), 8), (4,)
    inputs = [torch.randn(shape).half().float().requires_grad_() for shape in shapes]
    (query, key, value), sinks = inputs[:3], inputs[3] + 2
    tensors = (tensor.to(dtype) for tensor in (query, key, value))
    ours = attention.attend_by_row(*tensors, attention.RowLayout(*sides), causal=True, window=window, sinks=sinks)
    assert len(calls) == (kernel == "flash")

    behind, scores = places[prefix:, None] - places, query @ key.repeat_interleave(2, 1).mT / 8**0.5
    weights = scores.masked_fill((behind < 0) | (behind >= (window or 999)), -torch.inf).exp()
    weights = weights / (weights.sum(-1, keepdim=True) + sinks.exp()[:, None, None])
    theirs = (weights @ value.repeat_interleave(2, 1)).transpose(1, 2)
    results = [[one, *torch.autograd.grad(one.square().sum(), inputs)] for one in (ours.float(), theirs)]
    tolerance = 5e-3 if kernel == "flash" else 1e-5
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("sinks", [None, torch.zeros(4, device="meta")])
def test_torchs_own_function_takes_those_arguments_on_the_meta_device(sinks, monkeypatch):
    monkeypatch.setattr(flash, "_has_flash", lambda device: True)
    query, key, value, layout = attention_inputs("meta")
    options = {"causal": True, "window": 4, "dropout": 0.1, "sinks": sinks}
    output = attention.attend_by_row(query, key.requires_grad_(), value, layout, **options)
    assert output.shape == query.transpose(1, 2).shape and torch.autograd.grad(output.sum(), key)[0].shape == key.shape


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize(("prefix", "window"), [(0, 5), (0, 23), (150, 30), (150, None)])
def test_a_long_row_needs_no_mask_of_its_whole_length(prefix, window, softcap, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_TOKENS", 16)
    places = torch.arange(prefix + 70)
    sides = [attention.Segments([len(part)], 0 * part, part) for part in (places[prefix:], places)]
    query, key, value = (torch.randn(1, 2, side.lengths[0], 8, requires_grad=True) for side in (*sides, sides[1]))
    layout = attention.RowLayout(*sides)
    ours = attention.attend_by_row(query, key, value, layout, causal=True, window=window, softcap=softcap)

    behind, scores = places[prefix:, None] - places, query @ key.mT / 8**0.5
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    theirs = (scores.masked_fill((behind < 0) | (behind >= (window or 999)), -torch.inf).softmax(-1) @ value).transpose(
        1, 2
    )
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(one.square().sum(), [query, key, value]) for one in (ours, theirs))
    )
    ((mask,),) = layout.masks.values()
    assert mask.shape == (16, 15 + window if window else len(places))
