"""LOMO against torch's SGD, and AdaLomo against its formulas written out in float64."""

import copy
import math
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
import transformers
from launch import on_ranks
from observers import Watch
from rounding import assert_rounds_without_bias
from tiny import tiny_config
from torch import nn
from torch.utils.checkpoint import checkpoint

import rawloop as rl
from rawloop import (
    AdaLomo,
    Lomo,
    UsageError,
    ddp_setup,
    decay_param_groups,
    load_checkpoint,
    lomo_backward,
    save_checkpoint,
    shard,
    skip_weight_gradients,
    vocab_loss,
)
from rawloop.text import label_logits, pack_labelled

WIDTH, VOCABULARY, RATE, DECAY = 48, 61, 0.05, 0.1


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, hidden):
        return hidden + self.down(self.dropout(self.up(self.norm(hidden)).relu_()))


class Net(nn.Module):
    """A tied head, a block used twice, a weight also read directly, a rank-3 kernel and an unused layer."""

    def __init__(self, dropout=0.0, checkpointed=False, chunked=False):
        super().__init__()
        torch.manual_seed(0)
        self.checkpointed, self.chunked = checkpointed, chunked
        self.embed = nn.Embedding(VOCABULARY, WIDTH, padding_idx=3)
        self.blocks = nn.ModuleList([Block(dropout), Block(dropout)])
        self.conv, self.mix = nn.Conv1d(WIDTH, WIDTH, 1, groups=WIDTH // 2), nn.Linear(WIDTH, WIDTH)
        self.head, self.unused = nn.Linear(WIDTH, VOCABULARY, bias=False), nn.Linear(2, 2)
        self.embed.weight = self.head.weight

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in (*self.blocks, self.blocks[0]):
            hidden = checkpoint(block, hidden, use_reentrant=False) if self.checkpointed else block(hidden)
        hidden = self.mix(self.conv(hidden.mT).mT) + self.mix.weight[0]
        if self.chunked:
            return vocab_loss(hidden, self.head.weight, tokens.roll(1, 1)) / tokens.numel()
        return F.cross_entropy(self.head(hidden).mT.float(), tokens.roll(1, 1))


def batch(step, rows=2, length=2):
    tokens = torch.randint(VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(step))
    tokens[0, 0], tokens[-1, -1] = 3, tokens[0, 1]  # the padding token, and a repeated one
    torch.manual_seed(step)
    return tokens


def adalomo_by_the_formulas(weight, state, step):
    value, grad = weight.double(), weight.grad.double()
    keep, square = 1 - step**-0.8, grad.square() + 1e-30
    if weight.ndim >= 2:
        square = square.flatten(1)
        state["R"] = keep * state.get("R", 0) + (1 - keep) * square.mean(1)
        state["C"] = keep * state.get("C", 0) + (1 - keep) * square.mean(0)
        variance = (torch.outer(state["R"], state["C"]) / state["R"].mean()).view_as(grad)
    else:
        variance = state["V"] = keep * state.get("V", 0) + (1 - keep) * square
    update = grad / variance.sqrt()
    update /= max(1, update.square().mean().sqrt())
    rate = RATE * max(1e-3, value.square().mean().sqrt())
    weight.copy_(value * (1 - rate * (DECAY if weight.ndim >= 2 else 0)) - rate * update)


def reference(net, kind, steps, shape, max_norm=0.0, clip_value=0.0):
    net.chunked = net.checkpointed = False
    groups = [
        {"params": [p for p in net.parameters() if p.ndim >= 2], "weight_decay": DECAY},
        {"params": [p for p in net.parameters() if p.ndim < 2]},
    ]
    sgd, states, norms = torch.optim.SGD(groups, lr=RATE), {p: {} for p in net.parameters()}, []
    for step in range(steps):
        net(batch(step, *shape)).backward()
        used = [p for p in net.parameters() if p.grad is not None]
        norms.append(float(torch.cat([p.grad.flatten() for p in used]).double().norm()))
        assert norms[-1] > max_norm  # so that clipping is active
        with torch.no_grad():
            for p in used:
                p.grad.clamp_(-(clip_value or math.inf), clip_value or math.inf).mul_(max_norm / norms[-1] or 1)
                if kind is AdaLomo:
                    adalomo_by_the_formulas(p, states[p], step + 1)
        if kind is Lomo:
            sgd.step()
        sgd.zero_grad()
    return norms


def fused_steps(net, optimizer, steps, shape, direct=True, share=slice(None), **options):
    norms = []
    for step in steps:
        with skip_weight_gradients(net) if direct else nullcontext():
            norms.append(lomo_backward(net(batch(step, *shape)[share]), optimizer, **options))
    return norms


CLIPPING = [{}, {"max_norm": 0.3}, {"clip_value": 0.01}, {"max_norm": 0.3, "clip_value": 0.01}]


@pytest.mark.parametrize("kind", [Lomo, AdaLomo])
@pytest.mark.parametrize("clipping", CLIPPING, ids=str)
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("path", ["hooks", "few tokens", "many tokens", "few, chunked loss", "many, chunked loss"])
def test_every_mode_equals_the_reference_with_dropout_on(kind, clipping, checkpointed, path):
    net, shape = Net(0.5, checkpointed, "chunked" in path), (4, 30) if "many" in path else (2, 2)
    expected = copy.deepcopy(net)
    optimizer = kind(decay_param_groups(net, DECAY), RATE)
    norms = fused_steps(net, optimizer, range(3), shape, path != "hooks", **clipping)
    assert norms == pytest.approx(reference(expected, kind, 3, shape, **clipping), rel=1e-4)
    torch.testing.assert_close(net.state_dict(), expected.state_dict(), atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize("options", [{"measure": False}, {"max_norm": 0.3}], ids=str)
def test_with_few_tokens_no_weight_gradient_is_built_and_backward_runs_once(options):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Embedding(300, 64), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 300, bias=False))
    net[3].weight = net[0].weight
    expected, tokens, passes = copy.deepcopy(net), torch.tensor([4, 9, 4]), []
    with skip_weight_gradients(net):
        loss = F.cross_entropy(net(tokens), tokens.flip(0) + 1)
        loss.register_hook(passes.append)
        with Watch() as watch:
            lomo_backward(loss, Lomo(net.parameters(), RATE), **options)
    assert len(passes) == 1 and watch.largest <= 3 * 300

    F.cross_entropy(expected(tokens), tokens.flip(0) + 1).backward()
    nn.utils.clip_grad_norm_(expected.parameters(), options.get("max_norm", math.inf))
    torch.optim.SGD(expected.parameters(), RATE).step()
    torch.testing.assert_close(net.state_dict(), expected.state_dict())


def test_gradients_are_freed_one_by_one():
    net, alive = Net(), []
    for weight in net.parameters():
        weight.register_post_accumulate_grad_hook(
            lambda _: alive.append(sum(p.grad is not None for p in net.parameters()))
        )
    fused_steps(net, Lomo(net.parameters(), RATE), [0], (2, 2), direct=False, max_norm=0.3)
    assert set(alive) == {1}


def test_the_model_is_left_as_it_was_found_even_after_an_error():
    net, expected = Net(chunked=True), Net()
    attributes = [set(vars(item)) for item in (*net.modules(), *net.parameters())]
    fused_steps(net, Lomo(net.parameters(), 0.0), [0], (2, 2))
    with pytest.raises(ZeroDivisionError), skip_weight_gradients(net):
        loss = net(batch(0))
        loss.register_hook(lambda _: 1 / 0)
        lomo_backward(loss, Lomo(net.parameters(), 1.0))
    assert attributes == [set(vars(item)) for item in (*net.modules(), *net.parameters())]
    with skip_weight_gradients(net):  # an ordinary backward still gives ordinary gradients
        net(batch(0)).backward()
    expected(batch(0)).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters() if p.grad is not None] for m in (net, expected)))
    torch.testing.assert_close(net.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_parameter_used_as_an_input_or_added_through_a_view():
    torch.manual_seed(0)
    net = nn.ParameterDict({"queries": torch.randn(2, 30), "offset": torch.randn(60), "shift": torch.randn(2, 30)})
    net.layer = nn.Linear(30, 30)

    def loss_of(model):
        return (model.layer(model.layer(model.queries)) + model.offset.view(2, 30) + model.shift).square().sum()

    expected = copy.deepcopy(net)
    with skip_weight_gradients(net):
        lomo_backward(loss_of(net), Lomo(net.parameters(), RATE), clip_value=0.5)
    loss_of(expected).backward()
    nn.utils.clip_grad_value_(expected.parameters(), 0.5)
    torch.optim.SGD(expected.parameters(), RATE).step()
    torch.testing.assert_close(net.state_dict(), expected.state_dict())


def test_misuse_is_refused_before_any_weight_moves():
    net = Net()
    optimizer = Lomo(net.parameters(), RATE)
    with pytest.raises(UsageError, match="use_reentrant=False"):
        lomo_backward(checkpoint(net.mix, net.embed(batch(0)), use_reentrant=True).sum(), optimizer)
    with pytest.raises(UsageError, match="Call lomo_backward"):
        optimizer.step()
    net(batch(0)).backward()
    with pytest.raises(UsageError, match="cannot accumulate"):
        lomo_backward(net(batch(1)), optimizer)
    torch.testing.assert_close(net.state_dict(), Net().state_dict(), rtol=0, atol=0)


def poison_the_last_gradient(net):
    def hook(module, inputs, output):
        output.register_hook(lambda grad: grad * math.inf)

    return net.embed.register_forward_hook(hook)


@pytest.mark.parametrize(("dtype", "options"), [(torch.float16, {}), (torch.float32, {"max_norm": 1.0})])
def test_an_inf_in_the_last_gradient_moves_no_weight(dtype, options):
    net = Net().to(dtype)
    optimizer = Lomo(net.parameters(), RATE)
    with poison_the_last_gradient(net):
        assert not math.isfinite(fused_steps(net, optimizer, [0], (2, 2), **options)[0])
    torch.testing.assert_close(net.state_dict(), Net().to(dtype).state_dict(), rtol=0, atol=0)
    assert optimizer.loss_scale == (2**15 if dtype == torch.float16 else 1)


@pytest.mark.parametrize("measure", [False, True])
def test_a_single_pass_skips_a_broken_loss_and_raises_for_a_broken_gradient(measure):
    net = Net()
    optimizer = Lomo(net.parameters(), RATE)
    assert math.isnan(lomo_backward(net(batch(0)) * math.nan, optimizer, measure=measure))
    torch.testing.assert_close(net.state_dict(), Net().state_dict(), rtol=0, atol=0)
    with poison_the_last_gradient(net), pytest.raises(UsageError, match="Do not save"):
        fused_steps(net, optimizer, [0], (2, 2), measure=measure)


def drift_down(dtype, folder):
    """1,000 updates of -1e-4 on weights of 1, each far below half their spacing; with a resume in the middle."""
    _, world, _ = ddp_setup()

    def run(steps, resume):
        net = nn.ParameterList([torch.ones(500, dtype=dtype)])
        optimizer = Lomo(net.parameters(), 1e-4, seed=7)
        if resume:
            load_checkpoint(folder, net, optimizer)
        for _ in range(steps):
            lomo_backward(net[0].float().sum(), optimizer)
        if steps == 400:
            save_checkpoint(folder, steps, net, optimizer)
        return net[0].detach().float(), optimizer.loss_scale

    run(400, resume=False)
    (resumed, scale), (unbroken, _) = run(601, resume=True), run(1001, resume=False)
    assert resumed.equal(unbroken) and resumed.mean() == pytest.approx(0.9, abs=0.005)
    if dtype == torch.float16 and world == 1:
        assert scale == 2**16  # it overflowed once, at the start, and has since grown back
    copies = [torch.empty_like(resumed) for _ in range(world)]
    torch.distributed.all_gather(copies, resumed)
    assert all(other.equal(resumed) for other in copies)


@pytest.mark.parametrize(("dtype", "ranks"), [(torch.bfloat16, 2), (torch.float16, 1)])
def test_small_updates_add_up_in_16_bit_weights(dtype, ranks, tmp_path):
    on_ranks(ranks, drift_down, dtype, tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_weight_becomes_one_of_the_two_neighbours_of_its_exact_value_without_bias(dtype):
    assert_rounds_without_bias(dtype, "cpu")


@pytest.mark.parametrize("kind", [Lomo, AdaLomo])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_follow_fp32(kind, dtype):
    net = Net().to(dtype)
    start, expected = copy.deepcopy(net).float(), copy.deepcopy(net).float()
    optimizer = kind(decay_param_groups(net, DECAY), RATE)
    while not math.isfinite(norm := fused_steps(net, optimizer, [0], (4, 30), max_norm=0.3)[0]):
        assert optimizer.loss_scale > 1
    assert [norm] == pytest.approx(reference(expected, kind, 1, (4, 30), max_norm=0.3), rel=0.02)
    ours, theirs = ((m.head.weight.float() - start.head.weight).detach().flatten() for m in (net, expected))
    assert ours.dot(theirs) / theirs.dot(theirs) == pytest.approx(1, abs=0.1)  # the rounding noise averages out


def on_several_ranks(sharded, folder, steps):
    rank, world, device = ddp_setup()
    for kind in (Lomo, AdaLomo):
        for number, clipping in enumerate([CLIPPING[0], CLIPPING[3]]):
            net, expected, where = Net(checkpointed=True, chunked=True), Net(), folder / f"{kind.__name__}{number}"
            if sharded:
                shard(net, device, keep_whole=[net.head.weight] if number else [])
            optimizer = kind(decay_param_groups(net, DECAY), RATE)
            start = load_checkpoint(where, net, optimizer)
            norms = fused_steps(net, optimizer, range(start, steps), (6, 5), share=slice(rank, None, world), **clipping)
            save_checkpoint(where, steps, net, optimizer)
            assert norms == pytest.approx(reference(expected, kind, steps, (6, 5), **clipping)[start:], rel=1e-4)
            whole = {name: t.full_tensor() if hasattr(t, "full_tensor") else t for name, t in net.state_dict().items()}
            torch.testing.assert_close(whole, dict(expected.state_dict()), atol=5e-6, rtol=1e-4)


def test_replicated_and_sharded_ranks_equal_one_process_and_resume_each_other(tmp_path):
    for steps, (ranks, sharded) in enumerate([(2, True), (2, False), (3, True), (1, False)], 1):
        on_ranks(ranks, on_several_ranks, sharded, tmp_path, 2 * steps)


def use_different_weights():
    rank, _, _ = ddp_setup()
    torch.manual_seed(rank)
    net = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
    with pytest.raises(UsageError, match="start from different weights"):
        lomo_backward(net[0](torch.ones(2)).sum(), Lomo(net.parameters(), RATE))
    for weight in net.parameters():
        nn.init.ones_(weight)
    with pytest.raises(UsageError, match="use different weights"):
        lomo_backward(net[rank](torch.ones(2)).sum(), Lomo(net.parameters(), RATE))


def test_ranks_that_have_or_use_different_weights_are_refused_rather_than_mixed_up():
    on_ranks(2, use_different_weights)


def test_lomo_trains_a_classifier_as_sgd_does():
    ours, plain = (transformers.AutoModelForSequenceClassification.from_config(tiny_config("bert")) for _ in range(2))
    tokens, labels = torch.tensor([[5, 6, 7], [8, 9, 5]]), torch.tensor([0, 1])
    batch = pack_labelled({"input_ids": tokens, "labels": labels[:, None]}, [0, 1])
    rl.lomo_backward(F.cross_entropy(label_logits(ours, batch), batch.targets), rl.Lomo(ours.parameters(), 0.5))
    plain(tokens, labels=labels).loss.backward()
    torch.optim.SGD(plain.parameters(), 0.5).step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
