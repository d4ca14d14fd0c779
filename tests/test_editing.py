"""The diffs in docs/editing.md, on two ranks and across a resume, against a loop in plain PyTorch."""

import json
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from edits import after, arguments, before, edited, with_diffs, wrap
from launch import CAUSAL_LM, ROOT, check, logged, read_jsonl, train
from safetensors.torch import load_file
from text_cases import ROWS
from tiny import save_tiny, write_jsonl

from rawloop import step_rows

PAGE = (ROOT / "docs" / "editing.md").read_text(encoding="utf-8").partition("\n## An edit starts a new run")[0]
PAGE = PAGE.replace('["loss"] < 3', '["loss"] < 4.2')  # an untrained model has no row as easy as that
EDITS = {section.splitlines()[0]: section for section in PAGE.split("\n### ")[1:]}
WEIGHTS, Z_LOSS, HEAD, LIST, MUON, EMA, METRIC, ACCURACY, RATE = EDITS
WEIGHTED_ROWS = [row | {"weight": (1, 0.25, 0.5, 2.5)[index % 4]} for index, row in enumerate(ROWS)]
SUMS = [{"prompt": f"{a} + {b} =", "completion": f" {a + b}"} for a in range(30) for b in range(30)]
STEPS, BATCH, LR, DECAY, EPSILON = 4, 5, 0.02, 0.1, 1e-3  # with so large an epsilon, Adam does not blow up rounding


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tied"), "llama", tie_word_embeddings=True)


@pytest.fixture
def flags(start, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", WEIGHTED_ROWS)
    flags = {"model_name_or_path": start, "data_path": rows, "eval_data_path": rows, "output_dir": tmp_path / "run"}
    flags |= {"mixed_precision": "no", "disable_dropout": True, "num_samples": 0, "logging_steps": 1, "save_steps": 1}
    flags |= {"max_steps": STEPS, "global_batch_size": BATCH, "per_device_train_batch_size": 2, "weight_decay": DECAY}
    # The first step has the rate 0, so its checkpoint shows where a new head began.
    schedule = {"learning_rate": LR, "warmup_steps": 1, "lr_scheduler_type": "constant_with_warmup"}
    return flags | schedule | {"adam_epsilon": EPSILON}


def with_edit(name, folder, *more):
    (folder / CAUSAL_LM.name).write_text(with_diffs(CAUSAL_LM.read_text(encoding="utf-8"), EDITS[name]), "utf-8")
    return edited(folder / CAUSAL_LM.name, folder, *more)


def outputs_of(model, tokenizer, row):
    """Return the logits and the hidden states that predict a row's completion, and its tokens."""
    prompt = tokenizer(row["prompt"])["input_ids"]
    reply = [*tokenizer(row["completion"], add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
    output = model(torch.tensor([prompt + reply]), output_hidden_states=True)
    part = slice(len(prompt) - 1, -1)
    return output.logits[0, part], output.hidden_states[-1][0, part], torch.tensor(reply)


def plain_loop(edit, start, stop_head):
    """Return the model that the edit should export, its tokenizer and each step's loss."""
    model = transformers.AutoModelForCausalLM.from_pretrained(start)
    tokenizer = transformers.AutoTokenizer.from_pretrained(start)
    named = dict(model.named_parameters()) | dict(stop_head.named_parameters() if edit == HEAD else {})
    for_muon = [name for name, weight in named.items() if edit == MUON and "proj" in name]
    groups = [
        {"params": [weight], "weight_decay": DECAY * (weight.ndim > 1), "peak": LR / 10 if slow else LR}
        for name, weight in named.items()
        if name not in for_muon
        for slow in [edit == RATE and name == "model.embed_tokens.weight"]
    ]
    optimizers = [torch.optim.AdamW(groups, eps=EPSILON)]
    if for_muon:
        group = {"params": [named[name] for name in for_muon], "peak": LR}
        optimizers.append(torch.optim.Muon([group], weight_decay=DECAY, adjust_lr_fn="match_rms_adamw"))
    average = {name: weight.detach().clone() for name, weight in named.items()}
    rows, losses = SUMS if edit == LIST else WEIGHTED_ROWS, []

    for step in range(STEPS):
        total = count = 0
        for row in (rows[index] for index in step_rows(step, size=len(rows), batch_size=BATCH, seed=42)):
            logits, hidden, reply = outputs_of(model, tokenizer, row)
            each = F.cross_entropy(logits, reply, reduction="none")
            if edit == Z_LOSS:
                each = each + 0.05 * logits.exp().sum(-1).log() ** 2
            if edit == HEAD:
                is_last = (torch.arange(len(reply)) == len(reply) - 1).float()
                each = each + F.binary_cross_entropy(stop_head(hidden)[:, 0].sigmoid(), is_last, reduction="none")
            weight = row["weight"] if edit == WEIGHTS else 1
            total, count = total + weight * each.sum(), count + weight * len(reply)
        (total / count).backward()
        losses.append((step + 1, total.item() / count))
        torch.nn.utils.clip_grad_norm_(named.values(), 1.0)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * (step > 0)
            optimizer.step()
            optimizer.zero_grad()
        average = {name: 0.9 * average[name] + 0.1 * weight.detach() for name, weight in named.items()}
    for name, weight in named.items() if edit == EMA else ():
        weight.data = average[name]
    return model, tokenizer, losses


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_small_and_uses_only_public_names(edit):
    changes = "".join(re.findall(r"```diff\n(.*?)```", EDITS[edit], re.DOTALL))
    added = re.findall(r"^\+.*", changes, re.MULTILINE)
    assert 0 < len(added) <= 15 and not re.search(r"\._[a-z]|import _|rawloop\.tasks", "\n".join(added))


@pytest.mark.parametrize(
    ("edit", "fsdp"), [*((edit, False) for edit in EDITS if edit != ACCURACY), (HEAD, True), (EMA, True)]
)
def test_an_edit_equals_plain_pytorch_on_two_ranks_and_across_a_resume(edit, fsdp, flags, start, tmp_path):
    script, run = with_edit(edit, tmp_path), flags["output_dir"]
    flags |= {"fsdp": fsdp} | {Z_LOSS: {"z_loss": 0.05}, METRIC: {"metric_for_best_model": "easy_rows"}}.get(edit, {})
    if edit == LIST:
        flags |= {"data_path": None, "eval_data_path": None, "eval_fraction": 0}
    train(script, flags | {"stop_after_step": 2}, ranks=2)
    assert "after step 2" in train(script, flags, ranks=2)

    stop_head = torch.nn.Linear(32, 1)
    if edit == HEAD:
        stop_head.load_state_dict(load_file(run / "checkpoint-1/stop_head.safetensors"))
    model, tokenizer, losses = plain_loop(edit, start, stop_head)
    # Muon orthogonalises in bf16, which turns a difference in the last bit into one in the third digit.
    rounding = 100 if edit == MUON else 1
    torch.testing.assert_close(logged(run, "loss"), losses, rtol=1e-5 * rounding, atol=0)
    exported = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), atol=2e-5 * rounding, rtol=0)
    if edit == HEAD:
        torch.testing.assert_close(load_file(run / "model/stop_head.safetensors"), stop_head.state_dict())
    if edit != LIST:
        results = json.loads((run / "results.json").read_text())
        each = [F.cross_entropy(*outputs_of(exported, tokenizer, row)[::2], reduction="none") for row in ROWS]
        assert results["eval_loss"] == pytest.approx(torch.cat(each).mean().item(), rel=1e-5)
    if edit == METRIC:
        assert 0 < results["eval_easy_rows"] == sum(row.mean().item() < 4.2 for row in each) / len(each) < 1


@pytest.mark.parametrize("fsdp", [False, True])
def test_accuracy_counts_each_held_out_row_once_and_chooses_the_export(fsdp, flags, tmp_path):
    asked = ["ba", "be", "bi", "bo", "bu"]
    taught = [{"prompt": ask, "completion": "y" if ask == "bu" else "x"} for ask in asked]
    held = [{"prompt": ask, "completion": "x", "id": [number]} for number, ask in enumerate(asked)]
    flags |= {"data_path": write_jsonl(tmp_path / "taught.jsonl", taught), "fsdp": fsdp, "max_new_tokens": 3}
    flags |= {"eval_data_path": write_jsonl(tmp_path / "held.jsonl", held), "learning_rate": 0.01, "adam_epsilon": 1e-8}
    # Accuracy rises, so asking for the lowest makes sure that the best checkpoint is not the last.
    flags |= {"metric_for_best_model": "accuracy", "greater_is_better": False}
    flags |= {"max_steps": 12, "eval_steps": 2, "save_steps": 2}
    script, run = with_edit(ACCURACY, tmp_path), flags["output_dir"]
    train(script, flags | {"stop_after_step": 8}, ranks=2)
    train(script, flags, ranks=1 + fsdp)

    def replies_of(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        starts = [torch.tensor([tokenizer.encode(ask)]) for ask in asked]
        replies = [model.generate(start, max_new_tokens=3)[0, start.shape[1] :] for start in starts]
        return [tokenizer.decode(reply).removesuffix("</s>") for reply in replies]

    samples, accuracies = read_jsonl(run / "samples.jsonl"), dict(logged(run, "eval_accuracy"))
    assert [*accuracies] == [*range(2, 13, 2)]
    for step, accuracy in accuracies.items():
        replies = replies_of(run / f"checkpoint-{step}")
        found = [(one["row"], one["text"], one["reference"], one["fields"]) for one in samples if one["step"] == step]
        assert found == [(number, replies[number], "x", row) for number, row in enumerate(held)]
        assert accuracy == replies.count("x") / 5
    best = json.loads((run / "results.json").read_text())["eval_accuracy"]
    assert best == min(accuracies.values()) == replies_of(run / "model").count("x") / 5 < accuracies[12]
    assert [row["text"] for row in read_jsonl(run / "predictions.jsonl")] == replies_of(run / "model")


def test_check_accepts_an_average_that_is_exported_on_purpose(flags, tmp_path):
    passed, output = check(with_edit(EMA, tmp_path), flags, only=["resume", "export"])
    assert passed and "others that the last checkpoint holds" in output, output


FORGET_AVERAGE = (
    arguments("run.resume", {3: "dict(scaler=scaler, log=log)"}),
    before("watch_signals", 'del state["ema"]'),
)


def test_check_catches_an_average_that_the_checkpoint_forgets(flags, tmp_path):
    script = with_edit(EMA, tmp_path, *FORGET_AVERAGE)
    passed, output = check(script, flags, only=["resume", "export"])
    assert not passed and "FAIL  resume: the checkpoints agree, but the weights in model/ differ" in output
    assert "FAIL  export" in output and "moving average" in output


CUT_OFF = {
    "no weight": wrap("net", "{}.detach().requires_grad_()"),
    "only zeros": after("net", "loss = loss.detach() + 0 * loss"),
    "only the output layer": arguments("sum_over_logits", {1: "{}.detach()"}, within="Loss"),
}


@pytest.mark.parametrize("reaches", CUT_OFF)
def test_check_catches_a_loss_that_reaches_few_weights_although_they_decay(reaches, flags, tmp_path):
    decay = arguments("decay_param_groups", {1: "0.1"})
    unaware = arguments("log.record_step", {1: "1.0"})  # or the run itself would stop for having no gradient
    passed, output = check(edited(CAUSAL_LM, tmp_path, CUT_OFF[reaches], decay, unaware), flags, only=["gradients"])
    moved = int(reaches == "only the output layer")
    assert not passed and output.startswith(f"FAIL  gradients: the loss moved {moved} of 20 trained tensors"), output
