import json
import random

import pytest
import transformers
from launch import CLASSIFY, read_jsonl, refused, train
from tiny import save_tiny, write_jsonl

from rawloop import UsageError
from rawloop.text import classify, tagging
from rawloop.text.entities import entity_f1
from rawloop.text.labels import f1_scores
from rawloop.text.spans import parse_spans, span_f1


def test_f1_against_counts_worked_out_on_paper():
    # Class 0: 2 right of 3 predicted and 3 true. Class 1: 1 of 3 and 2. Class 2: 0 of 0 and 1.
    scores = f1_scores(predicted=[0, 0, 1, 1, 0, 1], gold=[0, 0, 0, 1, 1, 2])
    assert scores == pytest.approx({"eval_accuracy": 3 / 6, "eval_f1": 1 / 3, "eval_macro_f1": (2 / 3 + 2 / 5 + 0) / 3})


def test_span_f1_is_over_characters_and_rewards_finding_nothing():
    assert span_f1([(0, 2), (4, 7)], [(0, 2), (6, 7)]) == 2 * 3 / (5 + 3)
    assert (span_f1([], []), span_f1([(0, 1)], []), span_f1([], [(0, 1)])) == (1, 0, 0)


@pytest.mark.parametrize(
    "value",
    [
        [3, 4, 5, 9],
        "[3, 4, 5, 9]",
        "[(9, 10), (3, 6)]",
        [[3, 5], [4, 6], [9, 10, 0.5], [0, 2, 0.4]],
        "{(3, 6): 1.0, (0, 2): 0.3333, (9, 10): 0.5}",
        {"(3, 6)": 0.9, "(9, 10)": 1},
        "[{'start': 3, 'end': 6}, {'start': 9, 'end': 10, 'score': 0.7}]",
    ],
    ids=str,
)
def test_spans_in_every_form(value):
    assert parse_spans(value, 10, 0.5, "here") == [(3, 6), (9, 10)]


@pytest.mark.parametrize(
    "value", ["__import__('os').getpid()", "{(1, 2): x}", [[1]], [[2, 11]], [[4, 2]], [1.5], "7"], ids=str
)
def test_bad_spans_are_refused_and_never_evaluated(value):
    with pytest.raises(UsageError, match=r"^line 5: "):
        parse_spans(value, 10, 0.5, "line 5")


@pytest.fixture
def load(tmp_path):
    def call(task, rows, valid=None, **flags):
        flags["data_path"] = str(write_jsonl(tmp_path / "train.jsonl", rows))
        flags["eval_data_path"] = valid and str(write_jsonl(tmp_path / "valid.jsonl", valid))
        flags["model_name_or_path"] = str(save_tiny(tmp_path / "bert", "bert", transformers.AutoModel))
        return task.load_data((classify.ClassifyFlags if task is classify else tagging.TaggingFlags)(**flags))

    return call


def test_spans_label_the_tokens_that_they_overlap_and_no_others(load):
    # The text keeps its leading space, and the span's trailing space must not reach the next word.
    rows, _, _, config = load(tagging, [{"text": " ba be bi bo", "spans": [[4, 7], [11, 12]]}])
    assert rows["labels"][0].tolist() == [-100, 0, 1, 0, 1, -100]
    metrics, predictions = tagging.score(rows, [[0, 1, 1, 0]], config)
    assert predictions[0]["prediction"] == [(4, 9)]
    assert (metrics["eval_f1"], metrics["eval_span_f1"]) == (0.5, 2 * 3 / (5 + 4))


def test_spans_that_were_cut_off_count_as_missed(load):
    rows, _, _, config = load(tagging, [{"text": "ba be bi", "spans": [[0, 2], [6, 8]]}], max_length=4)
    assert rows.counts["cut to 4 tokens"] == 1
    assert tagging.score(rows, [[1, 0]], config)[0]["eval_span_f1"] == 2 * 2 / (2 + 4)


def test_a_words_first_token_carries_its_tag(load):
    rows, _, _, config = load(tagging, [{"tokens": ["ba", "bexx", "bi"], "ner_tags": ["O", "B-PER", "B-LOC"]}])
    assert config.id2label == {0: "O", 1: "B-LOC", 2: "B-PER"}
    assert rows["labels"][0].tolist() == [-100, 0, 2, -100, -100, 1, -100]
    metrics, (prediction,) = tagging.score(rows, [[0, 2, 1]], config)
    assert metrics["eval_span_f1"] == 1 and prediction["tags"] == ["O", "B-PER", "B-LOC"]
    with pytest.raises(UsageError, match="line 1: 2 words but 1 tags"):
        load(tagging, [{"tokens": ["ba", "be"], "tags": [0]}])


@pytest.mark.parametrize(
    ("labels", "flags", "names", "numbers"),
    [
        (["pos", "neg", "pos"], {}, ["neg", "pos"], [1, 0, 1]),
        ([10, "2", 2.0], {}, ["2", "10"], [1, 0, 0]),
        ([True, False, "TRUE"], {}, ["false", "true"], [1, 0, 1]),
        ([0, "none", 2], {"label_names": ("some", "none", "all")}, ["some", "none", "all"], [0, 1, 2]),
    ],
)
def test_labels_as_names_or_numbers(labels, flags, names, numbers, load):
    rows, _, _, config = load(classify, [{"text": "ba", "label": label} for label in labels], **flags)
    assert (list(config.id2label.values()), rows["labels"].scalars().tolist()) == (names, numbers)


def test_a_usual_pair_is_read_as_a_pair_and_labels_may_be_nested(load):
    records = [{"sentence1": "ba", "sentence2": "be", "labels": {"label": 4.9, "binary": n}} for n in (0, 1)]
    rows, _, tokenizer, _ = load(classify, records, label_column="labels.binary")
    assert tokenizer.decode(rows["input_ids"][0]) == "<s>ba</s>be</s>"
    assert rows["token_type_ids"][0].tolist() == [0, 0, 0, 1, 1]
    with pytest.raises(UsageError, match=r"line 1: the label 4\.9 is a score"):
        load(classify, records, label_column="labels.label")


def test_an_unseen_label_one_class_and_wrong_weights_are_errors(load):
    rows = [{"text": "ba", "label": label} for label in ("good", "bad")]
    with pytest.raises(UsageError, match=r"valid.jsonl, line 2: the label 'Good' is not one of bad, good"):
        load(classify, rows, [rows[0], {"text": "be", "label": "Good"}])
    with pytest.raises(UsageError, match="two or more"):
        load(classify, rows[:1])
    with pytest.raises(UsageError, match="one positive number for each of bad, good"):
        load(classify, rows, class_weights=(1.0, 2.0, 3.0))


def test_a_decoder_without_padding_trains_and_its_export_keeps_the_label_map(gpt2_folder, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2_folder, pad_token=None)
    tokenizer.save_pretrained(tmp_path / "start")
    transformers.AutoModel.from_pretrained(gpt2_folder, pad_token_id=None).save_pretrained(tmp_path / "start")
    rows = [{"text": "ko " * n + word, "label": word.upper()} for n in range(6) for word in ("ba", "fi", "du")]
    flags = {"model_name_or_path": tmp_path / "start", "data_path": write_jsonl(tmp_path / "rows.jsonl", rows)}
    flags |= {"label_names": "FI,DU,BA", "max_steps": 60, "learning_rate": 1e-2, "output_dir": tmp_path / "run"}
    assert "start from random values: score.weight" in train(CLASSIFY, flags)

    # The evaluation file has only one of the classes, so a map rebuilt from it would differ.
    evaluate = {"model_name_or_path": tmp_path / "run/model", "do_train": False, "output_dir": tmp_path / "eval"}
    train(CLASSIFY, evaluate | {"eval_data_path": write_jsonl(tmp_path / "one.jsonl", rows[::3])})
    assert {row["prediction"] for row in read_jsonl(tmp_path / "eval/predictions.jsonl")} == {"BA"}
    assert json.loads((tmp_path / "eval/results.json").read_text())["eval_accuracy"] == 1
    stock = transformers.pipeline("text-classification", str(tmp_path / "run/model"))
    assert [row["label"] for row in stock([row["text"] for row in rows], batch_size=5)] == [
        row["label"] for row in rows
    ]

    untrained = evaluate | {"model_name_or_path": tmp_path / "start", "eval_data_path": flags["data_path"]}
    assert "has no trained score.weight" in refused(CLASSIFY, untrained | {"output_dir": tmp_path / "random"})


@pytest.mark.parametrize("marks", ["BIES", "BILU", "BMES", "BMEW", "bilu"])
def test_entity_f1_equals_seqevals_in_every_scheme(marks):
    seqeval, draw = pytest.importorskip("seqeval.metrics"), random.Random(0)
    tags = ["O", "O", *(f"{mark}-{kind}" for mark in "BIES" for kind in ("X", "Y"))]
    gold = [draw.choices(tags, k=8) for _ in range(40)]
    predicted = [[tag if draw.random() < 0.8 else draw.choice(tags) for tag in row] for row in gold]
    respelt = str.maketrans("BIES", marks)
    ours = entity_f1(*([[tag.translate(respelt) for tag in row] for row in rows] for rows in (predicted, gold)))
    assert ours == pytest.approx(seqeval.f1_score(gold, predicted))


def test_no_tag_but_the_first_is_taken_for_outside(load):
    assert entity_f1([["B-PER", "O", "O"]], [["B-PER", "L-PER", "U-LOC"]]) == 0
    assert entity_f1([["B_PER", "O", "O"]], [["B_PER", "O", "MISC"]]) == 2 / 3
    record = {"tokens": ["ba", "be", "bi"], "tags": ["U-A", "none", "U-B"]}
    rows, _, _, config = load(tagging, [record], label_names=("none", "U-A", "U-B"))
    assert tagging.score(rows, [[1, 0, 1]], config)[0]["eval_entity_f1"] == 1 / 2
