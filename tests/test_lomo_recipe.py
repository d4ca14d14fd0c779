import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
import yaml
from edits import after, edited
from launch import LOMO, assert_same_run, logged, read_jsonl, refused, torchrun, train, weights
from text_cases import ROWS
from tiny import save_tiny, write_jsonl

from rawloop import UsageError
from rawloop.data.records import Source
from rawloop.recipes import lomo_finetune
from rawloop.recipes.lomo_finetune import Args
from rawloop.run.settings import parse_settings
from rawloop.text import choices


@pytest.fixture
def flags(translate_flags, tmp_path):
    folder = save_tiny(tmp_path / "start", "llama", tie_word_embeddings=True)
    own = {
        "model_name_or_path": folder,
        "data_path": write_jsonl(tmp_path / "rows.jsonl", ROWS),
        "mixed_precision": None,
    }
    return translate_flags | own | {"per_device_train_batch_size": 7, "output_dir": tmp_path / "run"}


def answer_losses(model, tokenizer, prompt, answer, on_inputs=False):
    start = tokenizer(prompt)["input_ids"]
    tokens = torch.tensor([*start, *tokenizer(answer, add_special_tokens=False)["input_ids"], tokenizer.eos_token_id])
    losses = F.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
    return losses if on_inputs else losses[len(start) - 1 :]


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("launch", "ranks", "changes"),
    [
        (train, 1, {"clip_grad_norm": 0, "logging_steps": 5}),
        (train, 1, {"clip_grad_norm": 0.5, "gradient_checkpointing": True, "train_on_inputs": True}),
        (train, 2, {"clip_grad_norm": 0.5, "clip_loss_value": 5.8}),
        (train, 3, {"clip_grad_norm": 0, "fsdp": True, "global_batch_size": 2}),
        pytest.param(
            torchrun, 2, {"clip_grad_norm": 0.5, "fsdp": True, "gradient_checkpointing": True}, marks=pytest.mark.sweep
        ),
    ],
)
def test_the_recipe_equals_plain_sgd(launch, ranks, changes, flags):
    flags |= {"learning_rate": 0.1, "lr_scheduler_type": "constant", "warmup_steps": 0, "max_steps": 3} | changes
    launch(LOMO, flags | {"disable_dropout": True}, ranks)
    model, tokenizer = stock(flags["model_name_or_path"])
    optimizer, size = torch.optim.SGD(model.parameters(), lr=0.1), flags["global_batch_size"]
    for rows in np.random.RandomState([42, 0]).permutation(23)[: 3 * size].reshape(3, size):
        pairs = [(ROWS[row]["prompt"], ROWS[row]["completion"], "train_on_inputs" in flags) for row in rows]
        losses = torch.cat([answer_losses(model, tokenizer, *pair) for pair in pairs])
        losses.clamp(max=flags.get("clip_loss_value", torch.inf)).mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), flags["clip_grad_norm"] or torch.inf)
        optimizer.step()
        optimizer.zero_grad()
    assert logged(flags["output_dir"], "grad_norm")[-1] == (3, pytest.approx(float(norm), rel=1e-4))
    torch.testing.assert_close(
        stock(flags["output_dir"] / "model")[0].state_dict(), model.state_dict(), atol=1e-5, rtol=1e-4
    )


def test_a_half_applied_step_stops_the_run_without_saving(flags, tmp_path):
    poison = "loss.register_hook(lambda grad: grad * (math.nan if (step, rank) == (3, 1) else 1))"
    script = edited(LOMO, tmp_path, after("objective", poison))
    assert "Do not save" in refused(
        script, flags | {"max_grad_norm": 0, "save_steps": 1, "save_total_limit": 1}, ranks=2
    )
    assert [path.name for path in flags["output_dir"].glob("checkpoint-*")] == ["checkpoint-3"]
    assert "step 4: non-finite gradient, update skipped" in train(
        script, flags | {"output_dir": tmp_path / "clipped"}, 2
    )


@pytest.mark.parametrize("per_token", [False, True])
def test_zero_shot_multiple_choice_ranks_by_likelihood(per_token, flags, tmp_path):
    rows = [
        {
            "prompt": row["prompt"].strip(),
            "choices": [ROWS[(at + n) % 23]["text"] for n in range(2 + at % 3)],
            "label": 1,
        }
        for at, row in enumerate(ROWS[:9])
    ]
    data = {"data_path": None, "eval_data_path": write_jsonl(tmp_path / "choices.jsonl", rows), "do_train": False}
    train(LOMO, flags | data | {"length_normalization": per_token, "per_device_eval_batch_size": 4}, ranks=2)
    model, tokenizer = stock(flags["model_name_or_path"])
    reduce = torch.mean if per_token else torch.sum
    losses = [
        [reduce(answer_losses(model, tokenizer, r["prompt"], " " + c)).item() for c in r["choices"]] for r in rows
    ]
    predictions = read_jsonl(flags["output_dir"] / "predictions.jsonl")
    torch.testing.assert_close([row["losses"] for row in predictions], losses, rtol=1e-5, atol=0)
    accuracy = sum(row.index(min(row)) == 1 for row in losses) / 9
    assert logged(flags["output_dir"], "eval_accuracy") == [(0, accuracy)] and 0 < accuracy < 1


def test_a_long_question_loses_its_start_and_a_bad_label_is_named(flags, tmp_path):
    row = {"prompt": "ba " * 30 + "ku", "choices": ["be", "bi bo"], "label": "bi bo"}
    flags |= {"data_path": write_jsonl(tmp_path / "a.jsonl", [row]), "max_length": 6, "preview": True}
    assert "<s> ba ku[[ bi bo</s>]]" in train(LOMO, flags)
    write_jsonl(tmp_path / "a.jsonl", [row, row | {"label": 2}])
    assert "line 2: the label '2' is neither" in refused(LOMO, flags)


OWN_CODE = """
import json, torch

class Pairs:
    def __init__(self, path, tokenizer, limit, share):
        assert share == 1e-3
        self.rows, self.tokenizer = [json.loads(line) for line in open(path)][:limit], tokenizer
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, index):
        answer = self.tokenizer(self.rows[index]["completion"] + "</s>", add_special_tokens=False)["input_ids"]
        return self.tokenizer(self.rows[index]["prompt"])["input_ids"], answer

def left_padder(width):
    def collate(items):
        def pad(rows, value):
            return torch.tensor([[value] * (width - len(row)) + row for row in rows])
        return {
            "input_ids": pad([p + a for p, a in items], 0),
            "attention_mask": pad([[1] * len(p + a) for p, a in items], 0),
            "labels": pad([a for _, a in items], -100),
        }
    return collate
"""


def test_a_users_own_dataset_and_collator_give_the_same_run_as_the_file(flags, tmp_path):
    (tmp_path / "my_data.py").write_text(OWN_CODE)
    config = "train_dataset:\n  target: my_data.Pairs\n  limit: 23\n  share: 1e-3\n"
    (tmp_path / "own.yaml").write_text(config + "collator: {target: 'my_data:left_padder', width: 100}\n")
    train(LOMO, flags | {"config": "own.yaml", "output_dir": "own"}, ranks=2, cwd=tmp_path)
    train(LOMO, flags, ranks=2)
    assert_same_run(tmp_path / "own", flags["output_dir"])
    train(LOMO, {"config": "own/run.yaml", "output_dir": "again"}, ranks=2, cwd=tmp_path)
    assert_same_run(tmp_path / "own", tmp_path / "again")
    assert yaml.safe_load((tmp_path / "own/run.yaml").read_text())["collator"]["width"] == 100
    wrong = flags | {"train_dataset": "{target: my_data.Pairs, limt: 3}"}
    assert "--train_dataset: cannot call my_data.Pairs" in refused(LOMO, wrong, cwd=tmp_path)


@pytest.mark.parametrize(
    "changes", [{"gradient_accumulation_steps": 2, "global_batch_size": None}, {"global_batch_size": 8}]
)
def test_accumulation_is_refused_with_what_to_do_instead(changes, flags):
    assert "cannot accumulate. For a larger batch, raise --per_device" in refused(LOMO, flags | changes)


def test_the_run_name_holds_what_differs_from_the_defaults():
    base = ["--model_name_or_path", "org/tiny", "--data_path", "data/copa.jsonl"]
    assert parse_settings(Args, [*base, "--learning_rate", "0.03"]).run_name == "copa-tiny"
    changed = ["--optim", "adalomo", "--learning_rate", "1e-3", "--clip_grad_norm", "5", "--bf16", "--tag", "b"]
    assert parse_settings(Args, base + changed).run_name == "copa-tiny-adalomo-lr0.001-norm5.0-bf16-b"


@pytest.mark.slow
def test_with_no_arguments_it_learns_the_sample(tmp_path):
    train(LOMO, {}, cwd=tmp_path)
    assert json.loads(next(tmp_path.glob("runs/*/results.json")).read_text())["eval_perplexity"] < 2


@pytest.mark.parametrize(
    ("labels", "answers"), [([2, 5, 14], [0, 1, 3]), (["2"], [0]), ([2, 0, 3], [2, 0, 3]), ([2, 0, 14], None)]
)
def test_the_whole_file_says_whether_a_label_is_a_choice_or_its_position(labels, answers):
    rows = Source("rows", records=[{"prompt": "ba", "choices": ["2", "5", "9", "14"], "label": one} for one in labels])
    if answers:
        assert choices.read_choices_or_examples(rows, lomo_finetune.Args())[1]["answer"].scalars().tolist() == answers
    else:
        with pytest.raises(UsageError, match="record 1: the label 2 may be a choice or"):
            choices.read_choices_or_examples(rows, lomo_finetune.Args())


def test_lomo_takes_mixed_precision_for_its_dtype(flags):
    flags |= {"mixed_precision": "bf16", "max_new_tokens": None, "per_device_train_batch_size": 7, "max_steps": 1}
    train(LOMO, flags)
    assert {weight.dtype for weight in weights(flags["output_dir"] / "model").values()} == {torch.bfloat16}
