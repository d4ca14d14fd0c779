import copy

import pytest
import torch
import torch.nn.functional as F
from tiny import tiny_seq2seq
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode

from rawloop import vocab_loss
from rawloop.tasks.seq2seq import PACKABLE, Seq2SeqLoss, decoder_start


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


class Watch(TorchDispatchMode):
    """Records each operation and the size of the largest tensor made."""

    def __init__(self):
        super().__init__()
        self.largest, self.operations = 0, set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.operations.add(str(operation))
        is_new = not any(output.alias_info for output in operation._schema.returns)  # neither a view nor in place
        self.largest = max(self.largest, result.numel() if is_new and isinstance(result, torch.Tensor) else 0)
        return result


def test_no_tensor_is_larger_than_a_chunk_of_logits():
    hidden, weight = torch.randn(400, 4, requires_grad=True), torch.randn(1000, 4, requires_grad=True)
    with Watch() as watch:
        vocab_loss(hidden, weight, torch.randint(1000, (400,)), label_smoothing=0.1, chunk_rows=10).backward()
    assert watch.largest == 10 * 1000


def seq2seq_case(family, **options):
    model = tiny_seq2seq(family, **options)
    lengths = [(5, 1), (30, 40), (2, 9), (41, 3), (17, 22), (8, 35), (60, 12)]
    end = torch.tensor([2])
    sources = [torch.randint(4, 50, (length,)) for length, _ in lengths]
    labels = [torch.cat([torch.randint(4, 50, (length,)), end]) for _, length in lengths]
    wrapper = Seq2SeqLoss(model, pad_id=model.config.pad_token_id, start_id=decoder_start(model, labels[0].tolist()))
    data = {"input_ids": [row.tolist() for row in sources], "labels": [row.tolist() for row in labels]}
    return wrapper, data, sources, labels


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in (*PACKABLE, "umt5", "m2m_100", "t5gemma")),
        ("mbart", {"tie_word_embeddings": False}),
        ("mbart", {"attn_implementation": "eager"}),
        ("t5", {"tie_word_embeddings": False}),
    ],
)
def test_each_family_gets_its_own_loss_and_gradients(family, options):
    wrapper, data, sources, labels = seq2seq_case(family, **options)
    stock = copy.deepcopy(wrapper.model)
    assert wrapper.packed == (family in PACKABLE)
    assert wrapper.chunked == (family != "t5gemma")  # it caps its logits

    batch = wrapper.collate(data, list(range(len(labels))))
    ours = wrapper(batch) / batch["targets"]
    theirs = stock(
        input_ids=pad_sequence(sources, batch_first=True, padding_value=stock.config.pad_token_id),
        attention_mask=pad_sequence([torch.ones_like(row) for row in sources], batch_first=True),
        labels=pad_sequence(labels, batch_first=True, padding_value=-100),
    ).loss
    torch.testing.assert_close(ours, theirs)
    (ours + theirs).backward()
    grads = [{name: p.grad for name, p in m.named_parameters() if p.grad is not None} for m in (wrapper.model, stock)]
    torch.testing.assert_close(*grads, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["mbart", "t5"])
def test_a_packed_step_never_reads_a_value_back_from_the_device(family):
    wrapper, data, _, _ = seq2seq_case(family)
    batch = wrapper.collate(data, [0, 1, 2, 3])
    with Watch() as watch:
        wrapper(batch).backward()
    assert "aten.mm.default" in watch.operations
    assert not {"aten._local_scalar_dense.default", "aten.nonzero.default"} & watch.operations


def test_a_filler_weighs_nothing_but_reaches_every_parameter():
    wrapper, data, _, _ = seq2seq_case("mbart")
    loss = wrapper(wrapper.collate(data, []))
    loss.backward()
    assert loss == 0
    assert all(parameter.grad is not None and not parameter.grad.any() for parameter in wrapper.parameters())
