import pytest
import torch
import torch.nn.functional as F
from observers import Watch

import rawloop
import rawloop as rl
from rawloop import UsageError, map_logits, sum_over_logits, token_logprobs, vocab_loss
from rawloop.loss import Head


def loss_inputs(dtype=torch.float64):
    torch.manual_seed(0)
    tensors = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in [(3, 11, 8), (37, 8), (37,)]]
    targets = torch.randint(37, (3, 11))
    targets[1, 4:] = -100
    return *tensors, targets


def reference_loss(hidden, weight, bias, targets, smoothing=0.0):
    logits = F.linear(hidden, weight, bias).flatten(0, 1)
    return F.cross_entropy(logits, targets.flatten(), reduction="sum", label_smoothing=smoothing)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("chunk_rows", [1, 5, None])
def test_loss_and_gradients_equal_torch(smoothing, chunk_rows):
    hidden, weight, bias, targets = loss_inputs()
    ours = vocab_loss(hidden, weight, targets, bias=bias, label_smoothing=smoothing, chunk_rows=chunk_rows)
    theirs = reference_loss(hidden, weight, bias, targets, smoothing)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss * 0.3, [hidden, weight, bias]) for loss in (ours, theirs)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_it_is_close_to_fp32_and_gradients_stay_fp32(dtype):
    hidden, weight, bias, targets = loss_inputs(torch.float32)
    with torch.autocast("cpu", dtype):
        ours = vocab_loss(hidden, weight, targets, bias=bias, chunk_rows=7)
    theirs = reference_loss(hidden, weight, bias, targets)
    assert 0 < abs(ours - theirs) < 0.01 * theirs
    # A loss scale of 2**16 would overflow if it were applied in fp16.
    grads = [torch.autograd.grad(loss * 2**16, [hidden, weight]) for loss in (ours, theirs)]
    torch.testing.assert_close(*grads, atol=0.1 * 2**16, rtol=0.02)


def test_no_rows_give_zero_with_a_gradient_for_every_weight():
    hidden, weight, bias, targets = loss_inputs()
    loss = vocab_loss(hidden[:0], weight, targets[:0], bias=bias)
    loss.backward()
    assert loss == 0 and not weight.grad.any() and not bias.grad.any()


def test_a_second_backward_needs_a_retained_graph_and_is_not_scaled_twice():
    hidden, weight, _, targets = loss_inputs()
    loss = vocab_loss(hidden, weight, targets) * 0.3
    first = torch.autograd.grad(loss, weight, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, weight), first)
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_cap_really_removes_the_gradient_of_the_tokens_above_it():
    hidden, weight, _, targets = loss_inputs()
    each = F.cross_entropy(F.linear(hidden, weight).mT, targets, reduction="none")
    ours, theirs = vocab_loss(hidden, weight, targets, cap=5.0, chunk_rows=7), each.clamp(max=5.0).sum()
    assert 0 < (each > 5).sum() < (each > 0).sum()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, [hidden, weight]) for loss in (ours, theirs)))


def test_no_tensor_is_larger_than_a_chunk_of_logits():
    hidden, weight = torch.randn(400, 4, requires_grad=True), torch.randn(1000, 4, requires_grad=True)
    with Watch() as watch:
        vocab_loss(hidden, weight, torch.randint(1000, (400,)), label_smoothing=0.1, chunk_rows=10).backward()
    assert watch.largest == 10 * 1000


@pytest.fixture
def head(monkeypatch):
    """Slices of 5 of the 37-token vocabulary's logits."""
    monkeypatch.setattr(rawloop.loss, "CPU_LOGITS", 5 * 37)
    torch.manual_seed(0)
    return torch.nn.Linear(8, 37, dtype=torch.float64)


def in_place(logits, targets, weights):
    logits[:, 0] = -5
    return F.cross_entropy(logits, targets, reduction="none")


LOSSES = {
    "weighted": lambda logits, targets, weights: F.cross_entropy(logits, targets, reduction="none") * weights,
    "z-loss, already summed": lambda logits, targets, weights: logits.logsumexp(-1).square().sum(),
    "entropy": lambda logits, targets, weights: -logits.softmax(-1) * logits.log_softmax(-1),
    "in place": in_place,
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (3.0, 2.0)])
def test_any_function_of_the_logits_equals_plain_torch(name, scale, cap, head):
    hidden = torch.randn(23, 8, dtype=torch.float64, requires_grad=True)
    targets, weights, loss = torch.randint(37, (23,)), torch.rand(23, dtype=torch.float64), LOSSES[name]
    sizes = []

    def loss_of(logits, part):
        sizes.append(len(logits))
        return loss(logits, targets[part], weights[part])

    ours = sum_over_logits(loss_of, hidden, Head(head, scale, cap))
    theirs = loss(cap * torch.tanh(scale * head(hidden) / cap) if cap else head(hidden), targets, weights).sum()
    torch.testing.assert_close(ours, theirs)
    inputs = [hidden, *head.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(total * 0.3, inputs) for total in (ours, theirs)))
    assert max(sizes) == 5 and sum(sizes) == 23  # each logit is computed once


@pytest.mark.parametrize("frozen", [False, True])
def test_other_trained_tensors_in_the_loss_get_their_gradients_too(frozen, head):
    hidden = torch.randn(23, 8, dtype=torch.float64, requires_grad=not frozen)
    temperature, targets = torch.tensor(1.5, dtype=torch.float64, requires_grad=True), torch.randint(37, (23,))
    head.requires_grad_(not frozen)

    def loss_of(logits, part):
        return F.cross_entropy(logits / temperature, targets[part], reduction="none") * hidden[part].square().sum(1)

    ours, theirs = sum_over_logits(loss_of, hidden, head), loss_of(head(hidden), slice(None)).sum()
    inputs = [tensor for tensor in (temperature, hidden, *head.parameters()) if tensor.requires_grad]
    torch.testing.assert_close(*(torch.autograd.grad(total, inputs) for total in (ours, theirs)))


def test_token_logprobs_have_a_gradient_and_keep_no_logits(head):
    hidden, targets = torch.randn(23, 8, dtype=torch.float64, requires_grad=True), torch.randint(37, (23,))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape) or tensor, lambda t: t):
        ours = token_logprobs(hidden, head, targets)
    theirs = head(hidden).log_softmax(-1)[range(23), targets]
    torch.testing.assert_close(ours, theirs)
    inputs = [hidden, *head.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(each.sigmoid().sum(), inputs) for each in (ours, theirs)))
    assert not [shape for shape in kept if 37 in shape]


def test_a_detached_or_already_summed_function_is_named(head):
    hidden = torch.randn(23, 8, dtype=torch.float64)
    with pytest.raises(UsageError, match="no gradient with respect to the logits"):
        sum_over_logits(lambda logits, part: logits.detach(), hidden, head)
    with pytest.raises(UsageError, match="a value for each target"):
        map_logits(lambda logits, part: logits.sum(), hidden, head)


def test_fp16_does_not_overflow_in_the_heads_summed_gradient():
    weight, hidden = torch.zeros(4, 2, requires_grad=True), torch.full((400, 2), 500.0)
    with torch.autocast("cpu", torch.float16):
        (rl.vocab_loss(hidden, weight, torch.zeros(400, dtype=torch.long)) / 400).backward()
    torch.testing.assert_close(weight.grad[:, 0], torch.tensor([-375.0, 125, 125, 125]))
