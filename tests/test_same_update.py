"""Guarantee 1: one update, however it is split."""

import numpy as np
import pytest
import torch
import transformers
from edits import before, edited
from launch import TRANSLATE, logged, read_jsonl, torchrun, train, weights
from tiny import save_tiny_mbart
from variants import swept

STEPS, SMOOTHING, DECAY, CLIP = 5, 0.1, 0.05, 0.9


def plain_loop(folder, pairs_file, optim, rate, batch_size=7):
    """No rawloop here: padded batches, whole logits, and torch's and transformers' own tools."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, src_lang="zh_CN", tgt_lang="en_XX")
    pairs = read_jsonl(pairs_file)
    exempt = [p for name, p in model.named_parameters() if "bias" in name or "norm" in name]
    decayed = [p for name, p in model.named_parameters() if not ("bias" in name or "norm" in name)]
    groups = [{"params": decayed, "weight_decay": DECAY}, {"params": exempt, "weight_decay": 0.0}]
    optimizer = torch.optim.SGD(groups, lr=rate) if optim == "sgd" else torch.optim.AdamW(groups, lr=rate, eps=1e-5)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 2, STEPS)
    order = np.concatenate([np.random.RandomState([42, epoch]).permutation(len(pairs)) for epoch in range(2)])
    history = {"loss": [], "grad_norm": [], "learning_rate": []}
    for step in range(STEPS):
        rows = [pairs[row] for row in order[step * batch_size : (step + 1) * batch_size]]
        batch = tokenizer(
            [r["zh"] for r in rows], text_target=[r["en"] for r in rows], padding=True, return_tensors="pt"
        )
        batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
        logits = model(**batch).logits
        loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"], label_smoothing=SMOOTHING)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        for name, value in zip(history, [loss.item(), norm.item(), schedule.get_last_lr()[0]], strict=True):
            history[name].append((step + 1, value))
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model.state_dict(), history


@pytest.fixture
def flags(translate_flags, tmp_path):
    settings = {"optim": "sgd", "learning_rate": 0.5, "weight_decay": DECAY, "max_grad_norm": CLIP, "max_steps": STEPS}
    settings |= {"label_smoothing_factor": SMOOTHING, "disable_dropout": True, "output_dir": tmp_path / "run"}
    return translate_flags | settings | {"model_name_or_path": save_tiny_mbart(tmp_path / "two-layers", dropout=0.1)}


def assert_equals_plain_loop(flags):
    names = ("model_name_or_path", "data_path", "optim", "learning_rate", "global_batch_size")
    expected, history = plain_loop(*(flags[name] for name in names))
    actual = weights(flags["output_dir"] / "model")
    torch.testing.assert_close(actual, {name: expected[name] for name in actual}, atol=1e-5, rtol=1e-4)
    for name, values in history.items():
        torch.testing.assert_close(logged(flags["output_dir"], name), values, rtol=1e-5, atol=0)


@pytest.mark.parametrize(("ranks", "fsdp"), [swept(1, False), (2, False), (2, True)])
def test_torchrun_equals_a_plain_pytorch_loop(ranks, fsdp, flags):
    output = torchrun(TRANSLATE, flags | {"fsdp": fsdp}, ranks)
    assert_equals_plain_loop(flags)
    assert output.count("step 3/5") == 1
    assert "Warning" not in output


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (1, {"per_device_train_batch_size": 1}),
        (1, {"per_device_train_batch_size": 7, "dataloader_num_workers": 2}),
        (1, {"optim": "adamw", "learning_rate": 1e-3, "adam_epsilon": 1e-5}),
        (1, {"fsdp": True}),
        (2, {"gradient_checkpointing": True}),
        swept(3, {"per_device_train_batch_size": 1}),
        (3, {"per_device_train_batch_size": 2, "fsdp": True, "gradient_checkpointing": True}),
        (3, {"global_batch_size": 2}),  # one rank never has a row
        (3, {"global_batch_size": 2, "fsdp": True}),
    ],
    ids=str,
)
def test_every_split_equals_a_plain_pytorch_loop(ranks, changes, flags):
    train(TRANSLATE, flags | changes, ranks)
    assert_equals_plain_loop(flags | changes)


@pytest.mark.slow
def test_compiled_blocks_give_the_same_update(flags, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "0")  # or most of the time goes in probing for vector instructions
    train(TRANSLATE, flags | {"torch_compile": True})
    assert_equals_plain_loop(flags)


@pytest.mark.parametrize("fsdp", [False, True])
def test_an_untied_head_is_synchronised(fsdp, flags, tmp_path):
    flags |= {"model_name_or_path": save_tiny_mbart(tmp_path, tie_word_embeddings=False), "fsdp": fsdp}
    train(TRANSLATE, flags, ranks=2)
    assert "lm_head.weight" in weights(flags["output_dir"] / "model")
    assert_equals_plain_loop(flags)


def test_gradients_are_reduced_once_a_step(flags, tmp_path):
    hook = """
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
def counting(group, bucket):
    if bucket.is_last():
        rl.say("<all-reduce>")
    return allreduce_hook(group, bucket)
net.register_comm_hook(None, counting)
"""
    script = edited(TRANSLATE, tmp_path, before("choose_optimizer", hook))
    assert train(script, flags | {"per_device_train_batch_size": 1}, ranks=2).count("<all-reduce>") == STEPS
    assert logged(flags["output_dir"], "micro_batches")[0] == (1, 8)


@pytest.mark.parametrize("fsdp", [False, True])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32_with_fp32_weights(precision, fsdp, flags):
    train(TRANSLATE, flags | {"mixed_precision": precision, "fsdp": fsdp}, ranks=2)
    _, history = plain_loop(flags["model_name_or_path"], flags["data_path"], "sgd", 0.5)
    norms = logged(flags["output_dir"], "grad_norm")
    torch.testing.assert_close(norms, history["grad_norm"], rtol=0.03, atol=0)
    assert norms[0][1] != pytest.approx(history["grad_norm"][0][1], rel=1e-6)
    assert {tensor.dtype for tensor in weights(flags["output_dir"] / "model").values()} == {torch.float32}
