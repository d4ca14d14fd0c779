import json
import os
import resource
import signal

import pytest
import torch
import transformers
from launch import on_ranks, weights
from tiny import tiny_seq2seq
from torch import nn

import rawloop as rl
from rawloop import (
    UsageError,
    clip_gradients,
    ddp_setup,
    decay_param_groups,
    load_checkpoint,
    replicate,
    save_checkpoint,
    shard,
)


class Net(nn.Module):
    """Not from transformers: tied weights, a buffer, and sizes that two or three ranks do not divide."""

    def __init__(self, seed=0, width=67):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(71, width)
        self.blocks = nn.ModuleList([nn.Linear(width, width), nn.Linear(width, width)])
        self.head = nn.Linear(width, 71, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("mask", torch.rand(width) < 0.9)

    def forward(self, tokens):
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = block(hidden).tanh() * self.mask
        return nn.functional.cross_entropy(self.head(hidden), tokens.roll(1))


def take_steps(net, optimizer, steps, scheduler=None):
    for step in steps:

        def closure(step=step):
            optimizer.zero_grad()
            loss = net(torch.arange(step, step + 9))
            loss.backward()
            clip_gradients(net.parameters(), 0.5)
            return loss

        optimizer.step(closure)
        if scheduler:
            scheduler.step()


def names(folder):
    return sorted(path.name for path in folder.iterdir())


OPTIMIZERS = {
    "adamw": lambda net: torch.optim.AdamW(decay_param_groups(net, 0.1), fused=True),
    "sgd": lambda net: torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9),
    "nadam": lambda net: torch.optim.NAdam(net.named_parameters()),
    "adafactor": lambda net: torch.optim.Adafactor(net.parameters()),
    "lbfgs": lambda net: torch.optim.LBFGS(net.parameters(), lr=0.1, max_iter=2),
    "8bit": lambda net: pytest.importorskip("bitsandbytes").optim.AdamW8bit(net.parameters()),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_any_optimizer_and_a_scheduler_continue_with_the_same_bits(kind, tmp_path):
    def build(seed):
        net = Net(seed)
        optimizer = OPTIMIZERS[kind](net)
        return net, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])

    net, optimizer, scheduler = build(0)
    take_steps(net, optimizer, range(3), scheduler)
    save_checkpoint(tmp_path, 3, net, optimizer, state={"scheduler": scheduler})
    take_steps(net, optimizer, range(3, 6), scheduler)

    other, optimizer, scheduler = build(1)
    assert load_checkpoint(tmp_path, other, optimizer, state={"scheduler": scheduler}) == 3
    if kind == "8bit":
        assert optimizer.state[other.embed.weight]["state1"].dtype == torch.uint8
    take_steps(other, optimizer, range(3, 6), scheduler)
    torch.testing.assert_close(other.state_dict(), net.state_dict(), rtol=0, atol=0)


def test_fp32_state_of_16_bit_weights_is_not_rounded(tmp_path):
    net = Net().bfloat16()
    optimizer, moment = torch.optim.SGD(net.parameters(), momentum=0.9), torch.rand(71, 67)
    optimizer.state[net.embed.weight]["momentum_buffer"] = moment
    save_checkpoint(tmp_path, 1, net, optimizer)
    optimizer = torch.optim.SGD(net.parameters(), momentum=0.9)
    load_checkpoint(tmp_path, net, optimizer)
    torch.testing.assert_close(optimizer.state[net.embed.weight]["momentum_buffer"], moment, rtol=0, atol=0)


def test_a_plain_module_is_a_complete_state_dict_even_when_compiled(tmp_path):
    net, other = Net(), Net(1)
    folder = save_checkpoint(tmp_path, 0, torch.compile(net))
    other.load_state_dict(weights(folder))
    torch.testing.assert_close(other.state_dict(), net.state_dict(), rtol=0, atol=0)
    assert names(folder) == ["model.safetensors", "rawloop.json"]


@pytest.mark.parametrize("family", ["mbart", "t5", "marian"])
def test_from_pretrained_misses_nothing_and_keeps_weights_tied(family, tmp_path):
    model = tiny_seq2seq(family).eval()
    folder = save_checkpoint(tmp_path, 1, model)
    loaded, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert loaded.lm_head.weight is loaded.get_input_embeddings().weight
    assert "lm_head.weight" not in weights(folder)
    inputs = {"input_ids": torch.tensor([[5, 6, 7]]), "decoder_input_ids": torch.tensor([[2, 8]])}
    torch.testing.assert_close(loaded(**inputs).logits, model(**inputs).logits)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("harm", [truncate, flip_a_bit, os.remove])
@pytest.mark.parametrize("name", ["model.safetensors", "state.safetensors", "state.json", "rawloop.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(harm, name, tmp_path, capsys):
    net = Net()
    optimizer = OPTIMIZERS["adamw"](net)
    take_steps(net, optimizer, range(1))
    for step in (9, 10):
        save_checkpoint(tmp_path, step, net, optimizer)
    harm(tmp_path / "checkpoint-10" / name)
    assert load_checkpoint(tmp_path, net, optimizer) == 9
    assert "checkpoint-10 is not a whole" in capsys.readouterr().out
    with pytest.raises(UsageError, match="checkpoint-10 is not a whole"):
        load_checkpoint(tmp_path / "checkpoint-10", net)
    save_checkpoint(tmp_path, 10, net, optimizer)
    assert load_checkpoint(tmp_path, net, optimizer) == 10


def test_no_checkpoint_means_step_zero_but_only_damaged_ones_is_an_error(tmp_path):
    assert load_checkpoint(tmp_path / "new", Net()) == 0
    with pytest.raises(UsageError, match="checkpoint-7"):
        load_checkpoint(tmp_path / "checkpoint-7", Net())
    truncate(save_checkpoint(tmp_path, 1, Net()) / "model.safetensors")
    with pytest.raises(UsageError, match="Cannot resume"):
        load_checkpoint(tmp_path, Net())


def test_rotation_goes_by_step_and_keeps_the_best(tmp_path):
    for step, score in [(5, float("nan")), (20, 0.9), (90, 0.9), (200, 0.5), (1000, None)]:
        save_checkpoint(tmp_path, step, Net(), keep=2, score=score)
    assert names(tmp_path) == ["checkpoint-1000", "checkpoint-20", "checkpoint-200"]


def test_rotation_and_replacement_never_delete_what_rawloop_did_not_write(tmp_path):
    for name in ("checkpoint-1", "checkpoint-4", "checkpoint-best"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "notes.txt").write_text("mine")
    (save_checkpoint(tmp_path, 2, Net(), keep=1) / "notes.txt").write_text("mine")
    for step in (3, 4):
        save_checkpoint(tmp_path, step, Net(), keep=1)
    assert len(list(tmp_path.glob("*/notes.txt"))) == 4
    assert not (tmp_path / "checkpoint-3").exists()
    assert load_checkpoint(tmp_path, Net()) == 4


def test_a_damaged_later_checkpoint_does_not_push_out_the_new_one(tmp_path):
    truncate(save_checkpoint(tmp_path, 8, Net()) / "model.safetensors")
    save_checkpoint(tmp_path, 6, Net(), keep=1)
    assert load_checkpoint(tmp_path, Net()) == 6


def test_what_does_not_fit_is_refused_before_anything_changes(tmp_path):
    saved = Net()
    save_checkpoint(tmp_path, 1, saved, OPTIMIZERS["sgd"](saved), settings={"lr": 0.1, "betas": (1, 2), "seed": 3})
    net = Net(1)
    attempts = {
        r"lr: was 0.1, now 0.2\n  seed: was 3, now 4": {"settings": {"lr": 0.2, "betas": (1, 2), "seed": 4}},
        "state of SGD, not of AdamW": {"optimizer": OPTIMIZERS["adamw"](net)},
        "other parameter groups": {"optimizer": torch.optim.SGD(net.blocks.parameters())},
        "saved without scaler": {"state": {"scaler": torch.amp.GradScaler("cpu")}},
    }
    for message, options in attempts.items():
        with pytest.raises(UsageError, match=message):
            load_checkpoint(tmp_path, net, **options)
    torch.testing.assert_close(net.state_dict(), Net(1).state_dict(), rtol=0, atol=0)
    with pytest.raises(UsageError, match=r"was \(71, 67\) and is now \(71, 8\)"):
        load_checkpoint(tmp_path, Net(width=8))


def test_a_newer_format_and_state_that_needs_pickle_are_refused(tmp_path):
    net = Net()
    optimizer = OPTIMIZERS["sgd"](net)
    optimizer.param_groups[0]["callback"] = print
    with pytest.raises(UsageError, match=r"callback.*no pickle"):
        save_checkpoint(tmp_path, 1, net, optimizer)
    manifest = save_checkpoint(tmp_path, 1, net) / "rawloop.json"
    manifest.write_text(json.dumps({"format": 99}))
    with pytest.raises(UsageError, match=r"format 99.*Upgrade"):
        load_checkpoint(tmp_path, net)


def continue_for_two_steps(folder, wrap):
    _, _, device = ddp_setup()
    net = wrap(Net(), device)
    optimizer = OPTIMIZERS["adamw"](net)
    start = load_checkpoint(folder, net, optimizer)
    take_steps(net, optimizer, range(start, start + 2))
    save_checkpoint(folder, start + 2, net, optimizer, keep=1)


def test_one_run_moves_between_layouts_and_numbers_of_ranks(tmp_path):
    for ranks, wrap in [(2, shard), (3, shard), (2, replicate), (1, replicate), (2, shard)]:
        on_ranks(ranks, continue_for_two_steps, tmp_path, wrap)
    net = Net()
    take_steps(net, OPTIMIZERS["adamw"](net), range(10))
    torch.testing.assert_close(weights(tmp_path / "checkpoint-10"), dict(net.state_dict()))


def save_without_room(folder):
    _, _, device = ddp_setup()
    net = shard(Net(), device)
    save_checkpoint(folder, 1, net, keep=1)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    with pytest.raises(UsageError, match=r"Could not save .*checkpoint-2"):
        save_checkpoint(folder, 2, net, keep=1)
    assert load_checkpoint(folder, net) == 1


def test_a_failed_write_raises_on_every_rank_and_costs_nothing(tmp_path):
    on_ranks(2, save_without_room, tmp_path)
    assert names(tmp_path) == ["checkpoint-1"]


def test_state_may_be_numbers_containers_tensors_and_generators(tmp_path):
    def fresh():
        nested = {"seen": [], "average": torch.zeros(2), 7: (0, torch.Generator())}
        return {"count": 0, "best": None, "nested": nested, "history": [9, 9, 9], "noise": torch.Generator()}

    model, saved, loaded = torch.nn.Linear(1, 1), fresh(), fresh()
    saved |= {"count": 3, "best": 0.25, "history": [1.5]}
    saved["nested"] |= {"seen": ["a", {"b": 1}], "average": torch.ones(2), 7: (1, torch.Generator().manual_seed(2))}
    torch.rand(3, generator=saved["noise"].manual_seed(1))
    save_checkpoint(tmp_path, 1, model, state=saved)
    nested, average, history, noise = loaded["nested"], loaded["nested"]["average"], loaded["history"], loaded["noise"]
    load_checkpoint(tmp_path, model, state=loaded)
    assert (loaded["count"], loaded["best"], history, average.tolist()) == (3, 0.25, [1.5], [1, 1])
    assert nested["seen"] == ["a", {"b": 1}] and nested[7][0] == 1
    for ours, theirs in ((noise, saved["noise"]), (nested[7][1], saved["nested"][7][1])):
        assert torch.equal(torch.rand(3, generator=ours), torch.rand(3, generator=theirs))


def test_a_second_optimizer_that_was_not_saved_is_named(tmp_path):
    model = torch.nn.Linear(1, 1)
    optimizers = [torch.optim.AdamW([model.weight]), torch.optim.SGD([model.bias])]
    save_checkpoint(tmp_path, 1, model, optimizers[0])
    with pytest.raises(UsageError, match="saved without optimizer 2"):
        load_checkpoint(tmp_path, model, optimizers)


def test_a_setting_that_a_checkpoint_lacks_passes_only_when_it_is_not_set(tmp_path):
    model = torch.nn.Linear(2, 2)
    rl.save_checkpoint(tmp_path, 1, model, settings={"rate": 1})
    assert rl.load_checkpoint(tmp_path, model, settings={"rate": 1, "smoothing": None}) == 1
    with pytest.raises(rl.UsageError, match=r"smoothing: was not set, now 0\.1"):
        rl.load_checkpoint(tmp_path, model, settings={"rate": 1, "smoothing": 0.1})
