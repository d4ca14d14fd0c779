"""Each text preset trains on a few made-up rows in the layout of its dataset."""

import pytest
import yaml
from chat_cases import FAULTS
from launch import CAUSAL_LM, LOMO, ROOT, TRANSLATE, logged, read_jsonl, refused, train, weights
from preset_cases import AJOUBLUE, PRESETS
from tiny import write_jsonl

from rawloop.run.settings import presets
from rawloop.text.translation import rouge

SUPERGLUE = {
    "boolq": ({"passage": "ba", "question": "be", "label": 1}, "ba\nQuestion: be?\nAnswer:[[ Yes</s>]]"),
    "multirc": (
        {"paragraph": "ba", "question": "be", "answer": "bi", "label": 0},
        '"bi" a correct answer?\nAnswer:[[ No',
    ),
    "wic": ({"word": "ba", "sentence1": "be", "sentence2": "bi", "label": True}, "sentences?\nAnswer:[[ Yes"),
    "wsc": ({"text": "ba", "span1_text": "be", "span2_text": "bi", "label": 0}, '"bi" refer to "be"?\nAnswer:[[ No'),
    "rte": ({"premise": "ba", "hypothesis": "be", "label": 0}, "that: be\nAnswer:[[ Yes"),
    "copa": ({"premise": "ba.", "choice1": "be", "choice2": "bi", "question": "cause", "label": 1}, "ba because[[ bi"),
    "record": (
        {"passage": "ba\n@highlight\nbe", "query": "bi", "entities": ["da", "de", "di"], "answers": ["di", "da"]},
        "ba\n- be\nbi\nWhat does @placeholder stand for?\nAnswer:[[ di</s>]]",
    ),
}


def test_every_text_preset_is_covered():
    others = {name for name in presets() if name.startswith(("mbart", "wan", "vlm", "chat", "grpo", "t5", "distill"))}
    assert set(presets()) - {*others, *SUPERGLUE} == set(PRESETS) and len(PRESETS) == 15


@pytest.mark.parametrize("name", PRESETS)
def test_the_preset_trains_on_a_local_file(name, gpt2_folder, tmp_path):
    expected, rows, shown = PRESETS[name]
    preset = yaml.safe_load(presets()[name].read_text(encoding="utf-8"))
    assert (preset["model_name_or_path"], preset["max_length"], preset["num_train_epochs"]) == expected
    assert float(preset["learning_rate"]) == (1e-4 if name in ("gpt-finetuning", "gorani") else 5e-5)

    script, data = ROOT / "recipes" / f"{preset['objective']}.py", write_jsonl(tmp_path / "rows.jsonl", rows * 4)
    flags = {"config": name, "model_name_or_path": gpt2_folder, "data_path": data, "max_length": 64}
    assert shown in train(script, flags | {"preview": True, "eval_fraction": 0})
    flags |= {"eval_data_path": data, "eval_on_start": True, "max_steps": 3, "save_steps": 3, "eval_steps": 3}
    train(script, flags | {"mixed_precision": "no", "output_dir": tmp_path / "run"})
    (first, before), (last, after) = logged(tmp_path / "run", "eval_loss")
    assert (first, last) == (0, 3) and after < before


def test_a_preset_never_falls_back(tmp_path):
    assert "needs --data_path" in refused(CAUSAL_LM, {"config": "gpt"}, cwd=tmp_path)
    assert "objective is 'classify'" in refused(CAUSAL_LM, {"config": "nsmc"}, cwd=tmp_path)
    offline = {"config": "gpt-finetuning", "data_path": write_jsonl(tmp_path / "rows.jsonl", [{"content": "ba"}])}
    assert f"cannot load {AJOUBLUE}" in refused(CAUSAL_LM, offline, cwd=tmp_path)


@pytest.mark.parametrize("name", SUPERGLUE)
def test_the_superglue_preset_trains_on_a_local_file(name, gpt2_folder, tmp_path):
    row, shown = SUPERGLUE[name]
    data = write_jsonl(tmp_path / "rows.jsonl", [row] * 3)
    flags = {"config": name, "model_name_or_path": gpt2_folder, "data_path": data, "eval_data_path": data}
    assert shown in train(LOMO, flags | {"preview": True})
    train(LOMO, flags | {"per_device_train_batch_size": 2, "num_train_epochs": 2, "output_dir": tmp_path / "run"})
    losses = [loss for _, loss in logged(tmp_path / "run", "eval_loss")]
    assert losses[-1] < losses[0]
    assert [len(row["choices"]) for row in read_jsonl(tmp_path / "run/predictions.jsonl")] == [2] * 3


@pytest.mark.parametrize(
    ("name", "columns"), [("t5-summarise", ("document", "summary")), ("t5-dialogue", ("context", "response"))]
)
def test_the_encoder_decoder_preset_learns_and_is_scored_as_the_rouge_library_does(
    name, columns, mbart_folder, tmp_path
):
    scorer = pytest.importorskip("rouge_score.rouge_scorer").RougeScorer(["rouge1", "rougeL"])
    pairs = [("ba be bi", "da de di do"), ("ba be bi", "da de di do"), ("ba be bi", "de da fa")]
    data = write_jsonl(tmp_path / "rows.jsonl", [dict(zip(columns, pair, strict=True)) for pair in pairs])
    flags = {"config": name, "model_name_or_path": mbart_folder, "data_path": data, "eval_data_path": data}
    train(TRANSLATE, flags | {"max_length": 12, "max_steps": 30, "learning_rate": 1e-2, "output_dir": tmp_path / "run"})
    scores = [
        scorer.score(row["reference"], row["prediction"]) for row in read_jsonl(tmp_path / "run/predictions.jsonl")
    ]
    for kind in ("rouge1", "rougeL"):
        expected = 100 * sum(row[kind].fmeasure for row in scores) / 3
        assert logged(tmp_path / "run", f"eval_{kind}") == [(30, pytest.approx(expected))] and 50 < expected < 100


def test_rouge_counts_words_in_any_script():
    pytest.importorskip("rouge_score")
    assert rouge(["오늘 학교", "今天好"], ["오늘 학교", "今天坏"])["eval_rouge1"] == pytest.approx((100 + 200 / 3) / 2)


@pytest.mark.parametrize("changes", [{}, {"metric_for_best_model": "loss"}], ids=str)
def test_a_file_too_small_for_a_presets_share_and_batch_is_trained_on_whole(changes, chat_model, tmp_path):
    pytest.importorskip("peft")
    flags = {"model_name_or_path": chat_model, "data_path": FAULTS / "eight-chats.jsonl", "output_dir": tmp_path}
    flags |= {"config": "chat-lora"} | changes
    output = train(CAUSAL_LM, flags | {"stop_after_step": 1})
    assert "too few to hold any out" in output and "2 steps of 8 rows" in output
    assert "after step 1" in train(CAUSAL_LM, flags)
    assert all(weight.any() for weight in weights(tmp_path / "adapter").values())
