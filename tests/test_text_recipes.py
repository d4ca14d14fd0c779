"""The guarantees, for the four text recipes, against plain loops that use no rawloop."""

import json

import numpy as np
import pytest
import torch
from launch import (
    CLASSIFY,
    DIRECTOR,
    TAG_TOKENS,
    logged,
    read_jsonl,
    train,
    weights,
)
from safetensors.torch import load_file
from text_cases import CASES, ROWS, load, mean_loss, prepare_case
from tiny import write_jsonl
from variants import swept


@pytest.fixture(params=CASES)
def case(request, translate_flags, tmp_path):
    return prepare_case(request.param, translate_flags, tmp_path, layers=1)


SPLITS = [(2, {"gradient_checkpointing": True}), (3, {"fsdp": True, "per_device_train_batch_size": 1})]


@pytest.mark.parametrize(("ranks", "changes"), [swept(1, {"per_device_train_batch_size": 7}), *SPLITS], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_the_update_and_the_evaluation_equal_a_plain_loop(name, ranks, changes, translate_flags, tmp_path):
    script, flags, auto_class, terms = prepare_case(name, translate_flags, tmp_path)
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


def test_preview_shows_rows_and_writes_nothing(case):
    script, flags, _, _ = case
    output = train(script, flags | {"preview": True})
    assert output.count(" tokens") >= 5 and "[[" in output and "23 rows" in output
    assert not flags["output_dir"].exists()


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
