import json
import random

import pytest
import torch
import transformers
from chat_cases import FAULTS
from launch import CLASSIFY, TAG_TOKENS, read_jsonl, refused, train
from safetensors.torch import load_file
from tiny import save_tiny, write_jsonl

from rawloop import UsageError
from rawloop.text import classify, tagging
from rawloop.text.classes import f1_scores
from rawloop.text.entities import entity_f1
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


@pytest.fixture
def labelled(tmp_path, capsys):
    def call(task, path, **flags):
        flags.setdefault("model_name_or_path", str(save_tiny(tmp_path / "bert", "bert", transformers.AutoModel)))
        kind = classify.ClassifyFlags if task is classify else tagging.TaggingFlags
        rows, _, call.tokenizer, config = task.load_data(kind(data_path=str(FAULTS / path), eval_fraction=0, **flags))
        return rows, list(config.id2label.values()), capsys.readouterr().out

    return call


def test_a_label_that_may_mean_none_and_near_twins_are_warned_of(labelled):
    _, names, said = labelled(classify, "no-label.csv")
    assert names == ["-1", "0", "1"] and "classes: '-1' 1, '0' 2, '1' 2" in said and "--drop_labels=-1 drops it" in said
    rows, names, said = labelled(classify, "no-label.csv", drop_labels=("-1",))
    assert names == ["0", "1"] and "warning" not in said and "1 dropped for a label that means none" in rows.summary()
    assert "'POSITIVE', 'positive', 'positive.' are separate classes" in labelled(classify, "twin-labels.csv")[2]


def test_a_tag_of_minus_100_is_none(labelled):
    rows, names, _ = labelled(tagging, "ignored-tag.jsonl")
    assert names == ["0", "1"] and [label for label in rows["labels"][0] if label != -100] == [0, 0, 1]


def test_a_datasets_class_names_name_its_numbers_and_make_minus_1_none(labelled, tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["3", "1", "2"])}
    )
    datasets.Dataset.from_dict({"text": ["ba", "be", "bi"], "label": [1, -1, 0]}, features).to_parquet(
        tmp_path / "a.parquet"
    )
    rows, names, _ = labelled(classify, tmp_path / "a.parquet")
    assert names == ["3", "1", "2"] and rows["labels"].scalars().tolist() == [1, 0]


@pytest.mark.parametrize("name", ["entities.conll", "train.txt", "tabs.tsv"])
def test_conll_columns_give_the_same_rows_as_json(name, labelled, tmp_path):
    text = (FAULTS / "entities.conll").read_text()
    (tmp_path / name).write_text(
        text.replace(" ", "\t").partition("\n\n")[2] if "tabs" in name else text, newline="\r\n"
    )
    ours, theirs = (labelled(tagging, path)[0] for path in (tmp_path / name, "entities.jsonl"))
    assert ours.digest == theirs.digest and "fields not used: 'column_1', 'column_2'" in ours.summary()


def test_conll_u_and_a_broken_line(labelled, tmp_path):
    lines = ["# text = du pain", "1-2\tdu\t_\t_\t_", "1\tde\tde\tADP\t_", "2\tle\tle\tDET\t_", "3\tpain\tpain\tNOUN\t_"]
    (tmp_path / "a.conllu").write_text("\n".join(lines))
    rows, names, _ = labelled(tagging, tmp_path / "a.conllu")
    assert (rows["text"][0], names) == ("de le pain", ["ADP", "DET", "NOUN"])
    (tmp_path / "a.conll").write_text("a O\nb B-X\n\nc\n")
    with pytest.raises(UsageError, match=r"line 4: 1 column\(s\) where the file has 2"):
        labelled(tagging, tmp_path / "a.conll")


def test_control_strings_in_texts_to_label_stay_text_but_not_those_of_a_format(labelled, tmp_path):
    path = write_jsonl(
        tmp_path / "rows.jsonl",
        [{"text": "ba </s> be", "label": 0, "spans": [[3, 7]]}, {"text": "bi", "label": 1, "spans": []}],
    )
    for task, flags, ends in ((classify, {}, 1), (tagging, {}, 1), (classify, {"control_strings": "tokens"}, 2)):
        tokens = labelled(task, path, **flags)[0]["input_ids"][0].tolist()
        assert labelled.tokenizer.decode(tokens) == "<s>ba </s> be</s>" and tokens.count(2) == ends
    assert labelled(classify, path, text_format="{text}</s>ba")[0]["input_ids"][1].tolist().count(2) == 2


@pytest.mark.parametrize("script", [CLASSIFY, TAG_TOKENS], ids=["classify", "tag"])
def test_a_head_is_kept_by_name_in_any_order_and_case(script, tmp_path):
    kind = getattr(transformers, f"AutoModelFor{'Sequence' if script == CLASSIFY else 'Token'}Classification")
    names = ["O", "B-PER", "B-LOC"]
    start = save_tiny(tmp_path / "start", "bert", kind, id2label=dict(enumerate(names)))
    rows = [{"text": "ba", "label": name.lower(), "tokens": ["ba"], "tags": [name.lower()]} for name in names]
    flags = {"model_name_or_path": start, "data_path": write_jsonl(tmp_path / "rows.jsonl", rows), "max_steps": 1}
    for given, order in ((None, [0, 1, 2]), ("o,b-loc,B-NEW,b-per", [0, 3, 1])):
        run = tmp_path / str(bool(given))
        train(script, flags | {"learning_rate": 0, "label_names": given, "output_dir": run})
        before, after = (load_file(folder / "model.safetensors") for folder in (start, run / "model"))
        assert torch.equal(after["classifier.weight"][order], before["classifier.weight"])
        assert list(kind.from_pretrained(run / "model").config.id2label.values()) == (
            given.split(",") if given else names
        )


@pytest.mark.parametrize("marks", ["BIO", "BIOES"])
def test_entity_f1_equals_seqevals(marks):
    seqeval = pytest.importorskip("seqeval.metrics")
    tags, draw = ["O", *(f"{mark}-{kind}" for mark in marks if mark != "O" for kind in "XY")], torch.manual_seed(0)
    for _ in range(20):
        predicted, gold = (
            [[tags[at] for at in row] for row in torch.randint(len(tags), (30, 6), generator=draw)] for _ in "ab"
        )
        assert entity_f1(predicted, gold) == pytest.approx(seqeval.f1_score(gold, predicted))


def test_entity_f1_counts_a_wrong_type_and_a_word_that_was_cut_off(labelled):
    rows, names, _ = labelled(tagging, "entities.jsonl", max_length=24)
    config = transformers.BertConfig(id2label=dict(enumerate(names)))
    right = [labels[labels != -100].tolist() for labels in rows["labels"]]
    assert [[names[label] for label in row if label] for row in right] == [["B-LOC"], ["B-ORG", "B-LOC"]]
    assert tagging.score(rows, right, config)[0]["eval_entity_f1"] == 2 * 3 / (3 + 4)
    swapped = [[{1: 2, 2: 1}.get(label, 0) for label in row] for row in right]
    assert tagging.score(rows, swapped, config)[0]["eval_entity_f1"] == 0
