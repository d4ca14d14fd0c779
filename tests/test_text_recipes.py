"""The guarantees, for the four text recipes, against plain loops that use no rawloop."""

import json
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from launch import (
    CAUSAL_LM,
    CLASSIFY,
    DIRECTOR,
    TAG_TOKENS,
    as_argv,
    assert_same_run,
    logged,
    read_jsonl,
    run,
    train,
    weights,
)
from safetensors.torch import load_file
from tiny import random_pairs, save_tiny, write_jsonl

CLASS_WEIGHTS = torch.tensor([1.0, 3.0])
ROWS = [
    {"prompt": pair["zh"] + "\n", "completion": pair["en"], "text": pair["en"], "label": int(index % 3 == 0)}
    | {"spans": [[at, at + 2] for at in range(0, len(pair["en"]), 3) if pair["en"][at] == "b"]}
    for index, pair in enumerate(random_pairs(23))
]


def causal_terms(model, tokenizer, row, head):
    prompt = tokenizer(row["prompt"])["input_ids"]
    completion = [*tokenizer(row["completion"], add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
    loss = model(torch.tensor([prompt + completion]), labels=torch.tensor([[-100] * len(prompt) + completion])).loss
    return loss * len(completion), len(completion)


def classify_terms(model, tokenizer, row, head):
    logits = model(**tokenizer(row["text"], row["prompt"].strip(), return_tensors="pt")).logits
    weight = CLASS_WEIGHTS[row["label"]]
    return F.cross_entropy(logits, torch.tensor([row["label"]])) * weight, weight


def tagging_terms(model, tokenizer, row, head):
    labels = torch.tensor([int(word[0] == "b") for word in row["text"].split()])  # each word is one token
    logits = model(**tokenizer(row["text"], return_tensors="pt")).logits[0, 1:-1]
    return F.cross_entropy(logits, labels, CLASS_WEIGHTS, reduction="sum"), CLASS_WEIGHTS[labels].sum()


def director_terms(model, tokenizer, row, head):
    tokens = torch.tensor([*tokenizer(row["text"])["input_ids"], tokenizer.eos_token_id])
    output = model(tokens[None], labels=tokens[None], output_hidden_states=True)
    chances = head(output.hidden_states[-1][0, :-1]).sigmoid()
    is_next = F.one_hot(tokens[1:], chances.shape[1]).bool()
    class_loss = F.binary_cross_entropy(chances[is_next], torch.full((len(tokens) - 1,), float(row["label"])))
    total = output.loss + 0.2 * class_loss + (chances[~is_next] - 0.5).square().mean()
    return total * (len(tokens) - 1), len(tokens) - 1


WEIGHTED = {"class_weights": "1,3"}
CASES = {
    "causal_lm": (CAUSAL_LM, "llama", "AutoModelForCausalLM", causal_terms, {"max_new_tokens": 4}),
    "classify": (
        CLASSIFY,
        "bert",
        "AutoModelForSequenceClassification",
        classify_terms,
        WEIGHTED | {"text_column": "text", "text_pair_column": "prompt"},
    ),
    "tag_tokens": (TAG_TOKENS, "bert", "AutoModelForTokenClassification", tagging_terms, WEIGHTED),
    "director": (DIRECTOR, "gpt2", "AutoModelForCausalLM", director_terms, {"max_new_tokens": 4}),
}


@pytest.fixture(params=CASES)
def case(request, translate_flags, tmp_path):
    script, family, auto_class, terms, own = CASES[request.param]
    auto_class = getattr(transformers, auto_class)
    flags = translate_flags | own | {"output_dir": tmp_path / "run", "model_name_or_path": tmp_path / "start"}
    save_tiny(flags["model_name_or_path"], family, auto_class)
    return script, flags | {"data_path": write_jsonl(tmp_path / "rows.jsonl", ROWS)}, auto_class, terms


def load(folder, auto_class):
    model, head = auto_class.from_pretrained(folder).eval(), None
    if auto_class is transformers.AutoModelForCausalLM:
        head = torch.nn.Linear(32, model.config.vocab_size)
        saved = folder / "director_head.safetensors"
        head.load_state_dict(load_file(saved) if saved.exists() else {k: 0 * v for k, v in head.state_dict().items()})
    return model, transformers.AutoTokenizer.from_pretrained(folder), head


def mean_loss(terms, model, tokenizer, head, rows):
    losses, counts = zip(*(terms(model, tokenizer, row, head) for row in rows), strict=True)
    return sum(losses) / sum(counts)


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [
        (1, {"per_device_train_batch_size": 7}),
        (2, {"gradient_checkpointing": True}),
        (3, {"fsdp": True, "per_device_train_batch_size": 1}),
    ],
    ids=str,
)
def test_the_update_and_the_evaluation_equal_a_plain_loop(ranks, changes, case, tmp_path):
    script, flags, auto_class, terms = case
    flags |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "warmup_steps": 0, "max_steps": 3}
    flags |= {"max_grad_norm": 0, "disable_dropout": True, "per_device_eval_batch_size": 2}
    train(script, flags | changes | {"eval_data_path": write_jsonl(tmp_path / "valid.jsonl", ROWS[:7])}, ranks)

    model, tokenizer, head = load(flags["model_name_or_path"], auto_class)
    optimizer = torch.optim.SGD([*model.parameters(), *(head.parameters() if head else [])], lr=0.1)
    for step, rows in enumerate(np.random.RandomState([42, 0]).permutation(23)[:21].reshape(3, 7)):
        loss = mean_loss(terms, model, tokenizer, head, [ROWS[row] for row in rows])
        assert logged(flags["output_dir"], "loss")[step][1] == pytest.approx(loss.item(), rel=1e-4)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    trained, _, trained_head = load(flags["output_dir"] / "model", auto_class)
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=1e-5, rtol=1e-4)
    if script == DIRECTOR:
        assert head.weight.any()
        torch.testing.assert_close(trained_head.state_dict(), head.state_dict(), atol=1e-7, rtol=1e-3)

    expected = mean_loss(terms, model, tokenizer, head, ROWS[:7]).item()
    assert logged(flags["output_dir"], "eval_loss") == [(3, pytest.approx(expected, rel=1e-4))]
    predictions = read_jsonl(flags["output_dir"] / "predictions.jsonl")
    if "text" in predictions[0]:
        assert [row["text"] for row in predictions] == [row["text"] for row in ROWS[:7]]
    else:
        assert [row["targets"] for row in predictions] == [len(row["text"].split()) + 1 for row in ROWS[:7]]


@pytest.mark.parametrize("changes", [{"fsdp": True}, {"mixed_precision": "fp16"}], ids=str)
def test_a_stopped_run_ends_with_the_same_bits_and_exports_its_best(changes, case, tmp_path):
    script, flags, _, _ = case
    flags |= changes | {"eval_fraction": 0.2, "eval_steps": 2, "metric_for_best_model": "loss", "max_steps": 6}
    train(script, flags | {"stop_after_step": 3}, ranks=2)
    train(script, flags, ranks=2)
    train(script, flags | {"output_dir": tmp_path / "unbroken"}, ranks=2)
    assert_same_run(flags["output_dir"], tmp_path / "unbroken")
    best, _ = min(logged(flags["output_dir"], "eval_loss"), key=lambda entry: entry[1])
    for path in (flags["output_dir"] / "model").glob("*.safetensors"):
        assert path.read_bytes() == (tmp_path / "unbroken" / f"checkpoint-{best}" / path.name).read_bytes()
    if script in (CAUSAL_LM, DIRECTOR):
        assert read_jsonl(flags["output_dir"] / "samples.jsonl") == read_jsonl(tmp_path / "unbroken" / "samples.jsonl")


def test_preview_shows_rows_and_writes_nothing(case):
    script, flags, _, _ = case
    output = train(script, flags | {"preview": True})
    assert output.count(" tokens") >= 5 and "[[" in output and "23 rows" in output
    assert not flags["output_dir"].exists()


@pytest.mark.slow
def test_rawloop_check_passes(case):
    script, flags, _, _ = case
    command = "import sys; from rawloop.command.main import main; sys.exit(main())"
    assert run([sys.executable, "-c", command, "check", script, *as_argv(flags)]).count("pass  ") == 4


def test_a_frozen_director_trains_only_its_head(gpt2_folder, translate_flags, tmp_path):
    flags = {"model_name_or_path": gpt2_folder, "data_path": write_jsonl(tmp_path / "rows.jsonl", ROWS)}
    train(DIRECTOR, translate_flags | flags | {"director_frozen": True, "output_dir": tmp_path / "run"}, ranks=2)
    torch.testing.assert_close(weights(tmp_path / "run/model"), weights(gpt2_folder), rtol=0, atol=0)
    losses = [loss for _, loss in logged(tmp_path / "run", "class_loss")]
    assert losses[0] == pytest.approx(np.log(2)) and losses[-1] < losses[0]
    assert all("director_head" in name for name in load_file(tmp_path / "run/checkpoint-8/state.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize(("script", "metric"), [(CLASSIFY, "eval_accuracy"), (TAG_TOKENS, "eval_span_f1")])
def test_with_no_arguments_the_labellers_learn_their_sample(script, metric, tmp_path):
    assert "from scratch" in train(script, {}, cwd=tmp_path)
    assert json.loads(next(tmp_path.glob("runs/*/results.json")).read_text())[metric] > 0.95
