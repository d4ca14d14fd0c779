"""Rows that share their start are computed once, and give what separate rows give."""

import copy
import dataclasses
import json
import random
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from family_cases import HYBRIDS, SINKS
from flash_on_cpu import use_plain_flash
from launch import ROOT, logged, on_ranks, train, weights
from tiny import save_tiny, tiny_config, write_jsonl

import rawloop as rl
from rawloop import run
from rawloop.models.lora import add_adapters, lora_config
from rawloop.models.mixers import mixers_of
from rawloop.models.probes import try_row_attention
from rawloop.models.training_mode import recompute_layers
from rawloop.recipes import causal_lm
from rawloop.text import hidden_states, label_logits, output_head, pack_labelled

FAMILIES = [("llama", {}), ("mistral", {"sliding_window": 6}), ("gpt2", {}), ("gemma2", {"sliding_window": 9})]
FAMILIES += [("qwen3_5_text", HYBRIDS["qwen3_5_text"]), ("gpt_oss", SINKS)]


def random_tree(seed):
    """Each row goes on from any point of an earlier one, so some are equal and some are the start of another."""
    draw, rows = random.Random(seed), [[]]
    for _ in range(draw.randint(2, 9)):
        parent = draw.choice(rows)
        start = parent[: draw.choice([len(parent), draw.randint(0, len(parent))])]
        rows.append(start + [draw.randint(3, 6) for _ in range(max(draw.choice([0, 1, 7, 70]), 2 - len(start)))])
    rows = [*rows[1:], rows[1]]
    labels = [[token if draw.random() < 0.7 else -100 for token in row[:-1]] + row[-1:] for row in rows]
    return {"input_ids": rows, "labels": labels}


class RowLosses(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.head = model, output_head(model)

    def forward(self, batch):
        return -rl.sum_by_row(rl.token_logprobs(hidden_states(self.model, batch), self.head, batch.targets), batch)


def flat_and_stock(family, auto_class=transformers.AutoModelForCausalLM, lora=False, **options):
    torch.manual_seed(0)
    model = auto_class.from_config(tiny_config(family, **options))
    if lora:  # with random values in both factors, so that both have a gradient
        config = lora_config(model, None, r=2, lora_alpha=2, init_lora_weights=False)
        add_adapters(model, config, None, revision=None, seed=0)
    stock = copy.deepcopy(model)
    assert try_row_attention(model) is None
    return model, stock


def separate_losses(stock, data):
    pairs = zip(map(torch.tensor, data["input_ids"]), map(torch.tensor, data["labels"]), strict=True)
    return torch.stack([F.cross_entropy(stock(x[None]).logits[0, :-1].float(), y[1:]) for x, y in pairs])


def tokens_seen(model):
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    return counts


def check_random_steps(seeds, lora=False, fsdp=False, recompute=False):
    (rank, world), device = rl.rank_and_world(), torch.device("cpu")
    for seed in seeds:
        (family, options), data = FAMILIES[seed % len(FAMILIES)], random_tree(seed)
        model, stock = flat_and_stock(family, lora=lora, **options)
        if recompute:
            recompute_layers(model, None)
        net, lengths = (
            (rl.shard if fsdp else rl.replicate)(RowLosses(model), device),
            np.array([*map(len, data["input_ids"])]),
        )
        weights = torch.arange(1.0, len(lengths) + 1) / len(lengths)  # so that no two rows can be confused
        counts = (torch.tensor([sum(label != -100 for label in row[1:]) for row in data["labels"]])).float()
        expected = separate_losses(stock, data)
        (expected @ weights).backward()
        cut = {"max_rows": 3 + seed % 8, "packed": True, "device": device, "tokens": data["input_ids"]}
        for rows in rl.cut_step([*range(len(lengths))], lengths, rank=rank, world=world, **cut):
            losses = net(rl.pack(data, rows).to(device)) / counts[rows]
            torch.testing.assert_close(losses, expected[rows], atol=1e-5, rtol=1e-4)
            (losses @ weights[rows] * world).backward()
        for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
            grad = ours.grad.full_tensor() if fsdp and ours.requires_grad else ours.grad
            torch.testing.assert_close(grad, theirs.grad, atol=2e-5, rtol=1e-3)


def test_random_trees_give_the_losses_and_gradients_of_separate_rows():
    check_random_steps(range(30))


@pytest.mark.parametrize("recompute", [False, True])
def test_and_so_they_do_with_lora(recompute):
    pytest.importorskip("peft")
    check_random_steps([4, 5, 10, 11], lora=True, recompute=recompute)


def on_two_ranks(seeds, options):
    rl.ddp_setup()
    check_random_steps(seeds, **options)
    dist.destroy_process_group()


def test_and_so_they_do_on_two_ranks():
    on_ranks(2, on_two_ranks, range(24, 36), {})


@pytest.mark.parametrize("lora", [False, True])
def test_and_so_they_do_under_fsdp(lora):
    if lora:
        pytest.importorskip("peft")
    on_ranks(2, on_two_ranks, [4, 5, 16, 17], {"fsdp": True, "lora": lora, "recompute": lora})


def test_a_mixer_pads_no_short_row_to_a_long_one_and_projects_a_shared_start_once():
    model, _ = flat_and_stock("qwen3_5_text", **HYBRIDS["qwen3_5_text"])
    (mixer,), mixed, projected = mixers_of(model), [], []
    mixer.out_proj.register_forward_pre_hook(lambda _, inputs: mixed.append(inputs[0].shape[:2]))
    stock = mixer.out_proj.forward
    mixer.out_proj.forward = lambda values: projected.append(values.shape[:-1].numel()) or stock(values)
    rows = [[3] * 140 + [last, 4] for last in range(10, 14)] + [[last] * 6 for last in range(20, 24)]
    hidden_states(model, rl.pack({"input_ids": rows, "labels": rows}, range(8)))
    assert mixed == [(4, 141), (4, 5)] and projected == [144, 20]


@pytest.mark.parametrize("seed", range(30))
def test_each_distinct_start_is_one_token_of_the_tree(seed):
    data = random_tree(seed)
    batch = rl.pack(data, range(len(data["input_ids"])))
    starts = {tuple(row[:end]) for row in data["input_ids"] for end in range(1, len(row))}
    assert len((batch.tree.tokens if batch.tree else batch).input_ids) == len(starts) or (
        batch.tree is None and len(starts) >= 0.97 * len(batch.input_ids)
    )


@pytest.mark.parametrize("seed", [0, 1, 3, 4])
def test_the_flash_kernel_takes_trees_in_bf16(seed, monkeypatch):
    (family, options), data = FAMILIES[seed % 2], random_tree(seed)
    model, stock = flat_and_stock(family, **options)
    objective, batch = RowLosses(model), rl.pack(data, range(len(data["input_ids"])))
    calls = use_plain_flash(monkeypatch)
    with torch.autocast("cpu", torch.bfloat16):
        losses = objective(batch) / batch.target_rows.bincount()
    assert len(calls[0]) == len(batch.tree.tokens.input_ids) < len(batch.input_ids)
    torch.testing.assert_close(losses, separate_losses(stock, data), atol=2e-2, rtol=0)


ALIKE = {"input_ids": [[3, 4, 5, 6, 7], [3, 4, 5, 8, 9]], "labels": [[3, 4, 5, 6, 7], [3, 4, 5, 8, 9]]}


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("moved_first", [True, False])
def test_an_edit_of_a_packed_batch_is_trained_on(in_place, moved_first):
    model, stock = flat_and_stock("llama")
    batch = rl.pack(ALIKE, [0, 1]).to("cpu") if moved_first else rl.pack(ALIKE, [0, 1])
    if not in_place:
        batch.input_ids = batch.input_ids.clone()
    batch.input_ids[1] = 20
    edited = ALIKE | {"input_ids": [[3, 20, 5, 6, 7], [3, 4, 5, 8, 9]]}
    torch.testing.assert_close(RowLosses(model)(batch.to("cpu")) / 4, separate_losses(stock, edited))


@pytest.mark.parametrize(("family", "computed"), [("llama", 7), ("bert", 10)])
def test_a_classifier_shares_only_if_it_is_causal(family, computed):
    model, stock = flat_and_stock(family, transformers.AutoModelForSequenceClassification)
    seen = tokens_seen(model)
    logits = label_logits(model, pack_labelled(ALIKE | {"labels": [[0], [1]]}, [0, 1]))
    torch.testing.assert_close(logits, stock(torch.tensor(ALIKE["input_ids"])).logits)
    assert seen == [computed]


def test_rows_that_share_next_to_nothing_get_no_tree():
    rows = [[1, first, *range(10, 60)] for first in range(2, 9)]
    assert rl.pack({"input_ids": rows, "labels": rows}, range(7)).tree is None


def test_a_model_that_ignores_positions_is_padded():
    """Rotary positions may count on through rows that lie end to end, but not through the branches of a tree."""
    model = transformers.AutoModelForCausalLM.from_config(tiny_config("llama", initializer_range=0.5))

    def count_on(module, args, kwargs):
        return args[:1], {"position_ids": torch.arange(args[0].shape[1])[None]}

    model.model.rotary_emb.register_forward_pre_hook(count_on, with_kwargs=True)
    assert try_row_attention(model) == "gives other results for rows that share their start"


def test_a_ceiling_on_tokens_changes_no_update_even_on_a_resume_and_the_saving_is_reported(tmp_path):
    rows = [[*range(3, 23), *[30 + at] * 11] for at in range(12)]  # the last token of each is only predicted
    flags = {"model_name_or_path": save_tiny(tmp_path / "start", "llama", dropout=0.0), "eval_fraction": 0}
    flags |= {"data_path": write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": row} for row in rows]), "max_steps": 2}
    flags |= {"global_batch_size": 12, "optim": "sgd", "learning_rate": 0.5, "logging_steps": 1}
    flags |= {"mixed_precision": "no", "output_dir": tmp_path / "cut"}
    script, whole = ROOT / "recipes/causal_lm.py", {"output_dir": tmp_path / "whole", "per_device_max_tokens": 1000}
    assert f"saved {11 * 20 / (12 * 30):.0%} of the tokens" in train(script, flags | whole)
    train(script, flags | {"per_device_max_tokens": 100, "stop_after_step": 1}, ranks=2)
    assert "saved" not in train(script, flags | {"per_device_max_tokens": 10}).rpartition("step 2/2")[2]
    assert logged(tmp_path / "whole", "micro_batches") == [(1, 1), (2, 1)]
    assert logged(tmp_path / "cut", "micro_batches") == [(1, 4), (2, 12)]
    torch.testing.assert_close(weights(tmp_path / "cut/model"), weights(tmp_path / "whole/model"), atol=1e-6, rtol=0)


@pytest.mark.parametrize(("rows", "expected"), [([], sys.maxsize), (["--per_device_train_batch_size=3"], 3)])
def test_a_runs_own_file_keeps_its_ceilings(rows, expected, tmp_path):
    args = run.parse_settings(causal_lm.Args, ["--per_device_max_tokens=64", *rows])
    (file := tmp_path / "run.yaml").write_text(json.dumps(dataclasses.asdict(args), indent=0))
    again = run.parse_settings(causal_lm.Args, [f"--config={file}"])
    assert run.ceilings(args) == run.ceilings(again) == {"max_rows": expected, "max_tokens": 64}
