"""Rotary frequencies that depend on a row's length, against stock transformers on one row at a time."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import second_device
import torch
import torch.nn.functional as F
import transformers
from launch import CAUSAL_LM, on_ranks, read_jsonl, train
from replaying import replay_traces
from tiny import save_tiny, tiny_config, write_jsonl

import rawloop as rl
from rawloop.models.xla_buckets import padded_logits
from rawloop.text import (
    Sampler,
    continue_prompts,
    hidden_states,
    label_logits,
    output_head,
    pack_labelled,
    sample_groups,
    use_row_attention,
)

LIMIT = 24
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": LIMIT, "factor": 160 / LIMIT}
LONG |= {"short_factor": [1.0] * 8, "long_factor": [1.3, 1.5, 2, 4, 8, 16, 32, 44.0]}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
MODELS = {
    "longrope": ("phi3", {"rope_parameters": LONG, "original_max_position_embeddings": LIMIT}),
    "dynamic": ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": LIMIT}),
    "with its own scale": ("phimoe", {"rope_parameters": LONG | {"short_mscale": 1.0, "long_mscale": 1.5}, **EXPERTS}),
    "by layer": ("olmo3", {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64}),
}
MODELS["by layer"][1]["rope_parameters"] = {"sliding_attention": {"rope_type": "default"}, "full_attention": LONG}
both_paths = pytest.mark.parametrize("is_flat", [True, False], ids=["flat", "padded"])
both_kinds = pytest.mark.parametrize("kind", ["longrope", "dynamic"])


def model_and_alone(kind, is_flat, auto_class=transformers.AutoModelForCausalLM):
    """Return a model, and a function that gives one row's logits from a stock copy of it."""
    family, options = copy.deepcopy(MODELS[kind])
    model = auto_class.from_config(tiny_config(family, 20, initializer_range=0.3, **options)).eval()
    stock = copy.deepcopy(model)
    assert not is_flat or use_row_attention(model)

    def alone(tokens):
        stock(torch.tensor([[3]]))  # dynamic RoPE forgets the row before
        return stock(torch.tensor([list(tokens)]), use_cache=False).logits[0]

    alone.parameters = stock.parameters
    return model, alone


def tokens(count, seed):
    return random.Random(seed).choices(range(3, 20), k=count)


def losses_of(model, batch):
    return -rl.token_logprobs(hidden_states(model, batch), output_head(model), batch.targets)


@both_paths
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("shared", [0, 12])
def test_each_row_gets_the_losses_and_gradients_that_it_gets_alone(kind, is_flat, shared):
    model, alone = model_and_alone(kind, is_flat)
    rows = [tokens(shared, 0) + tokens(size - shared, size) for size in (40, 14, LIMIT + 1, LIMIT + 2, 31)]
    rows.append(rows[0][:20] if shared else tokens(20, 1))
    for numbers in (range(6), [0, 4], [3], [2], [1, 2]):
        expected = torch.cat(
            [F.cross_entropy(alone(rows[at][:-1]), torch.tensor(rows[at][1:]), reduction="none") for at in numbers]
        )
        losses = losses_of(model, rl.pack({"input_ids": rows, "labels": rows}, numbers).to("cpu"))
        torch.testing.assert_close(losses, expected, atol=1e-4, rtol=1e-4)
        (losses.mean() + expected.mean()).backward()
    for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3)


def test_a_start_is_computed_once_for_the_short_rows_and_once_for_the_long_ones():
    model, _ = model_and_alone("longrope", True)
    endings = [[3 + at] * size for at, size in enumerate([3, 4, 15, 16])]
    seen = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numel()))
    hidden_states(model, rl.pack_continuations([tokens(20, 0)], [endings], [0]))
    assert seen == [2 * 20 + 2 + 3 + 14 + 15]


@both_paths
@both_kinds
@pytest.mark.parametrize("copies", [1, 2])  # two make a tree of rows that have branches
@pytest.mark.parametrize("sizes", [(4, 25, 6), (25, 4, 20)], ids=str)
def test_each_branch_gets_what_a_row_of_its_own_gets(kind, is_flat, sizes, copies):
    model, alone = model_and_alone(kind, is_flat)
    history, endings = tokens(10, 0), [[3 + at, *tokens(size - 1, size)] for at, size in enumerate(sizes)]
    row = history + [token for ending in endings for token in ending]
    labels = [-100] * 11 + row[11:]
    data = {"input_ids": [row], "labels": [labels], "branches": [[10 + sizes[0], 10, 10 + sizes[0] + sizes[1], 10]]}
    read = [*endings[:2], endings[2][:-1]]  # nothing is predicted from the row's last token
    logits = [alone(history + some)[10 : 9 + len(ending)] for some, ending in zip(read, endings, strict=True)]
    targets = torch.tensor([token for ending in endings for token in ending[1:]])
    expected = F.cross_entropy(torch.cat(logits), targets, reduction="none").repeat(copies)
    torch.testing.assert_close(losses_of(model, rl.pack(data, [0] * copies)), expected, atol=1e-4, rtol=1e-4)


@both_paths
def test_a_classifier_and_a_padded_bucket_do_the_same(is_flat):
    model, alone = model_and_alone("longrope", is_flat, transformers.AutoModelForSequenceClassification)
    rows = [tokens(size, 0) for size in (LIMIT, 9, LIMIT + 1)]
    expected = torch.stack([*map(alone, rows)])
    logits = label_logits(model, pack_labelled({"input_ids": rows, "labels": [[0]] * 3}, range(3)))
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)
    bucket = torch.tensor([row + [0] * (32 - len(row)) for row in rows])
    logits = padded_logits(model, {"input_ids": bucket, "attention_mask": (bucket > 0).long()})
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


def run_on_a_second_device():
    model, _ = model_and_alone("longrope", True)
    batch = rl.pack_continuations([tokens(20, 0)], [[tokens(3, 1), tokens(15, 2), tokens(16, 3)]], [0])
    prompts = [tokens(size, size) for size in (3, 19, 30)]
    sample = partial(sample_groups, model, prompts, [[0], [1], [2]], count=2, max_new_tokens=12)
    with torch.no_grad():
        expected, drawn = hidden_states(model, batch), sample()
    with second_device.switched_on() as device:
        model.to(device)
        print("the step begins")
        hidden = hidden_states(model, batch.to(device))
        hidden.sum().backward()
        print("the step ends")
        torch.testing.assert_close(hidden.cpu(), expected)
        assert sample() == drawn


@pytest.mark.skipif(not second_device.AVAILABLE, reason="this torch cannot have a device that is written in Python")
def test_on_an_accelerator_a_step_waits_for_nothing_and_replies_are_the_same():
    output = on_ranks(1, run_on_a_second_device)
    assert "the step begins\nthe step ends" in output and "host waits" in output


@torch.no_grad()
def drawn_alone(alone, context, seed, count):
    found = list(context)
    for uniform in np.random.RandomState(seed).random_sample(count):
        found.append(int((alone(found)[-1].double().softmax(-1).cumsum(0) <= uniform).sum()))
        if found[-1] == 2:
            break
    return found[len(context) :]


@both_kinds
@pytest.mark.parametrize("decoder", ["paged", "replayed", "uncached"])
def test_replies_that_outgrow_the_limit_are_those_drawn_alone(kind, decoder, monkeypatch):
    model, alone = model_and_alone(kind, decoder != "uncached")
    if decoder == "replayed":
        replay_traces(monkeypatch)
    prompts, seeds = [tokens(size, size) for size in (3, 17, LIMIT, 30, 20)], [[at] for at in range(5)]
    expected = [[drawn_alone(alone, prompts[at], [at, number], 10) for number in range(2)] for at in range(5)]
    assert max(map(len, expected[1] + expected[4])) == 10
    for max_replies in (4, 10):
        assert sample_groups(model, prompts, seeds, count=2, max_new_tokens=10, max_replies=max_replies) == expected


@both_paths
@pytest.mark.parametrize("sizes", [(10, 30), (30, 12), (10, 22)], ids=str)
def test_a_later_turn_keeps_no_keys_of_the_other_frequencies(is_flat, sizes):
    model, alone = model_and_alone("longrope", is_flat)
    first, second = (tokens(size, 0) for size in sizes)
    sampler = Sampler(model, [first], [[7]], count=1, max_new_tokens=6)
    sampler.go_on(*sampler.run(), second)
    assert [reply.tokens for reply in sampler.run()] == [drawn_alone(alone, second, [7, 0, 1], 6)]


@torch.no_grad()
def test_continued_prompts_are_those_continued_alone():
    model, alone = model_and_alone("longrope", False)
    model.generation_config.eos_token_id = None
    prompts = [tokens(size, size) for size in (3, 30, 20, 6, 22, 33)]
    expected = [list(prompt) for prompt in prompts]
    for row in expected * 8:
        row.append(int(alone(row)[-1].argmax()))
    assert continue_prompts(model, prompts, max_new_tokens=8) == [row[-8:] for row in expected]


def test_a_longrope_model_scores_short_and_long_rows_in_one_batch_as_it_scores_each_alone(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [8.0] * 8, "factor": 10.0}
    shape = {"rope_parameters": rope, "original_max_position_embeddings": 16, "initializer_range": 0.3}
    stock = transformers.AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "phi", "phi3", **shape))
    rows = [torch.arange(size, 2 * size)[None] for size in (8, 40, 12)]
    data = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": row[0].tolist()} for row in rows])
    flags = {"model_name_or_path": tmp_path / "phi", "do_train": False, "eval_data_path": data, "num_samples": 0}
    train(CAUSAL_LM, flags | {"mixed_precision": "no", "output_dir": tmp_path / "run"})
    losses = [row["loss"] for row in read_jsonl(tmp_path / "run/predictions.jsonl")]
    assert losses == pytest.approx([stock(row, labels=row).loss.item() for row in rows], rel=1e-5)
