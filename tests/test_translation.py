"""Guarantees 4 and 5, and what is particular to translation."""

import json
import sys

import pytest
import torch
import transformers
from chat_cases import FAULTS
from edits import edited, prelude
from launch import GENERATE, ROOT, TRANSLATE, logged, read_jsonl, refused, run, torchrun, train, weights
from tiny import (
    literal_rows,
    mbart25_tokenizer,
    mbart50_tokenizer,
    random_pairs,
    t5_tokenizer,
    tiny_seq2seq,
    write_jsonl,
)
from variants import swept

from rawloop import UsageError
from rawloop.recipes import mbart_translate
from rawloop.recipes.mbart_translate import Args
from rawloop.run.settings import parse_settings
from rawloop.samples import zh_en
from rawloop.text import translation
from rawloop.text.scratch_mbart import train_tokenizer
from rawloop.text.translation import text_metrics

WITHOUT_RAWLOOP = """
import json, sys
sys.modules["rawloop"] = None
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
result = []
for folder in sys.argv[2:]:
    model, report = AutoModelForSeq2SeqLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    tokenizer = AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(sys.argv[1], return_tensors="pt")
    result.append([tokenizer.convert_ids_to_tokens(ids[0]) for ids in (inputs["input_ids"], model.generate(**inputs))])
print("RESULT", json.dumps(result))
"""


@pytest.fixture
def flags(translate_flags, tmp_path):
    valid = write_jsonl(tmp_path / "valid.jsonl", random_pairs(11, longest=9, seed=3))
    evaluation = {"eval_data_path": valid, "per_device_eval_batch_size": 2, "max_length": 16}
    return translate_flags | evaluation | {"output_dir": tmp_path / "run"}


def loss_row_by_row(folder, pairs):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = [tokenizer(pair["zh"], text_target=pair["en"], return_tensors="pt") for pair in pairs]
    counts = [row["labels"].numel() for row in rows]
    return sum(model(**row).loss.item() * count for row, count in zip(rows, counts, strict=True)) / sum(counts)


@pytest.mark.parametrize(
    ("launch", "ranks", "changes"),
    [
        (train, 4, {}),
        (train, 4, {"fsdp": True, "num_beams": 2}),
        swept(torchrun, 2, {"fsdp": True}),
    ],
)
def test_each_evaluation_row_counts_once_and_comes_back_in_order(launch, ranks, changes, flags, tmp_path):
    launch(TRANSLATE, flags | changes | {"eval_steps": 3, "label_smoothing_factor": 0.1}, ranks)
    folder, pairs = flags["output_dir"], read_jsonl(flags["eval_data_path"])
    predictions = read_jsonl(folder / "predictions.jsonl")
    assert [(row["source"], row["reference"]) for row in predictions] == [(pair["zh"], pair["en"]) for pair in pairs]
    assert [step for step, _ in logged(folder, "eval_loss")] == [3, 6, 8]
    assert logged(folder, "eval_loss")[-1][1] == pytest.approx(loss_row_by_row(folder / "model", pairs), rel=1e-5)

    alone = {"model_name_or_path": folder / "model", "data_path": None, "do_train": False, "fsdp": False}
    train(TRANSLATE, flags | changes | alone | {"output_dir": tmp_path / "alone"})
    assert read_jsonl(tmp_path / "alone" / "predictions.jsonl") == predictions


def test_evaluating_a_trained_folder_leaves_its_results_alone(flags):
    train(TRANSLATE, flags)
    results = (flags["output_dir"] / "results.json").read_text()
    train(TRANSLATE, flags | {"do_train": False, "num_beams": 2})
    (again,) = flags["output_dir"].glob("eval-*/results.json")
    assert json.loads(again.read_text())["eval_loss"] == json.loads(results)["eval_loss"]
    assert (flags["output_dir"] / "results.json").read_text() == results


@pytest.mark.parametrize("fsdp", [False, True])
def test_the_best_checkpoint_survives_rotation_and_is_exported(fsdp, flags):
    # The loss falls, so asking for the greatest makes the first evaluation the best.
    flags |= {"metric_for_best_model": "loss", "greater_is_better": True, "eval_steps": 2, "save_total_limit": 1}
    train(TRANSLATE, flags | {"fsdp": fsdp, "stop_after_step": 5}, ranks=2)
    train(TRANSLATE, flags | {"fsdp": fsdp}, ranks=2)
    folder = flags["output_dir"]
    losses = dict(logged(folder, "eval_loss"))
    assert max(losses, key=losses.get) == 2
    assert sorted(path.name for path in folder.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-8"]
    torch.testing.assert_close(weights(folder / "model"), weights(folder / "checkpoint-2"), rtol=0, atol=0)
    assert json.loads((folder / "results.json").read_text())["eval_loss"] == pytest.approx(losses[2])


LAYOUTS = [  # the family, its tokenizer, what the encoder reads, and how the decoder starts
    ("mbart", mbart50_tokenizer, "zh_CN {} </s>", "</s> en_XX"),
    ("mbart", mbart25_tokenizer, "{} </s> zh_CN", "en_XX"),
    ("t5", t5_tokenizer, "{} </s>", "<pad>"),
]


@pytest.mark.slow
def test_each_layout_memorises_and_its_export_translates_unaided(flags, tmp_path):
    """One test for all three, because the process without rawloop must pay for its own imports."""
    pairs, folders, expected = random_pairs(8, longest=6), [], []
    data = write_jsonl(tmp_path / "eight.jsonl", pairs)
    flags |= {"data_path": data, "eval_data_path": data, "max_steps": 120}
    flags |= {"global_batch_size": 8, "per_device_train_batch_size": 8}
    source, target = (" ".join("▁" + word for word in pairs[1][side].split()) for side in ("zh", "en"))
    for family, make_tokenizer, reads, starts in LAYOUTS:
        tokenizer, folder = make_tokenizer(), tmp_path / make_tokenizer.__name__
        tokenizer.save_pretrained(start := folder.with_suffix(".start"))
        tiny_seq2seq(family, len(tokenizer)).save_pretrained(start)
        train(TRANSLATE, flags | {"model_name_or_path": start, "output_dir": folder})
        assert [row["prediction"] for row in read_jsonl(folder / "predictions.jsonl")] == [pair["en"] for pair in pairs]
        assert {path.suffix for path in folder.glob("*/*")} == {".json", ".md", ".safetensors"}
        assert not list(folder.glob("model/state*"))
        folders += [folder / "model", folder / "checkpoint-120"]
        expected += [[reads.format(source).split(), f"{starts} {target} </s>".split()]] * 2

    output = run([sys.executable, "-c", WITHOUT_RAWLOOP, pairs[1]["zh"], *folders])
    assert json.loads(output.partition("RESULT")[2].splitlines()[0]) == expected


def test_the_prefix_is_read_but_not_reported_as_part_of_the_source(flags):
    preview = train(TRANSLATE, flags | {"source_prefix": "ku ko ", "preview": True})
    assert preview.count("zh_CN ▁ku ▁ko ") == 5
    train(TRANSLATE, flags | {"source_prefix": "ku ko ", "max_steps": 1})
    first = read_jsonl(flags["output_dir"] / "predictions.jsonl")[0]
    assert first["source"] == read_jsonl(flags["eval_data_path"])[0]["zh"]


def test_scores_equal_the_sacrebleu_command_on_a_chinese_target(tmp_path):
    pytest.importorskip("sacrebleu")
    sentences = [chinese for chinese, _ in zh_en.pairs()]
    references, predictions = sentences[:40], sentences[5:45]
    for name, lines in (("references", references), ("predictions", predictions)):
        (tmp_path / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    command = "references -i predictions -l en-zh -m bleu chrf -b -w 6 --quiet"
    bleu, chrf = json.loads(run([sys.executable, "-m", "sacrebleu", *command.split()], cwd=tmp_path))
    assert bleu > 10
    expected = {"eval_exact_match": 0, "eval_bleu": bleu, "eval_chrf": chrf}
    assert text_metrics(predictions, references, "zh_CN") == pytest.approx(expected)


def test_reported_scores_are_those_of_the_written_predictions(flags):
    sacrebleu = pytest.importorskip("sacrebleu")
    flags |= {"data_path": flags["eval_data_path"], "per_device_train_batch_size": 7}
    train(TRANSLATE, flags | {"max_length": 6, "max_steps": 60})  # rows are cut, references must not be
    rows = read_jsonl(flags["output_dir"] / "predictions.jsonl")
    references = [pair["en"] for pair in read_jsonl(flags["eval_data_path"])]
    expected = sacrebleu.corpus_chrf([row["prediction"] for row in rows], [references]).score
    assert logged(flags["output_dir"], "eval_chrf") == [(60, pytest.approx(expected))] and expected > 0


def test_a_tokenizer_from_scratch_is_the_same_each_time_and_loses_no_text(tmp_path, monkeypatch):
    tokenizers = []
    for cache in ("first", "second"):
        monkeypatch.setenv("RAWLOOP_CACHE", str(tmp_path / cache))
        tokenizers.append(train_tokenizer(literal_rows(zh_en.pairs(), ["source", "target"]), 300))
    assert tokenizers[0].backend_tokenizer.to_str() == tokenizers[1].backend_tokenizer.to_str()
    texts = [text for pair in zh_en.pairs()[::50] for text in pair]
    assert tokenizers[0].batch_decode(tokenizers[0](texts)["input_ids"], skip_special_tokens=True) == texts


def test_presets_parse_and_train_on_a_local_model(flags):
    assert parse_settings(Args, ["--config=mbart50", "--data_path=x"]).model_name_or_path.startswith("facebook/mbart")
    assert "(2.78 epochs, 1 warmup steps)" in train(
        TRANSLATE, flags | {"config": "mbart50", "max_steps": 2, "global_batch_size": None, "warmup_steps": None}
    )
    assert parse_settings(Args, [str(ROOT / "recipes/configs/mbart_scratch.yaml")]).scratch_width == 256


@pytest.mark.slow
def test_with_no_arguments_it_learns_the_sample(tmp_path):
    output = torchrun(TRANSLATE, {}, cwd=tmp_path)
    (path,) = tmp_path.glob("runs/mbart_translate-*/predictions.jsonl")
    rows = read_jsonl(path)
    assert "from scratch" in output and f"model:     {rows[0]['prediction']}" in output
    assert len(set(map(tuple, zh_en.pairs()))) == 2250 and len(rows) == 112  # no duplicates, so held out means unseen
    assert sum(row["prediction"] == row["reference"] for row in rows) > 0.9 * len(rows)


def pairs_of(model, path, **flags):
    flags = {"src_lang": "en", "tgt_lang": "de", "eval_fraction": 0} | flags
    rows, _, tokenizer, _ = translation.load_data(
        mbart_translate.Args(model_name_or_path=model, data_path=str(path), **flags)
    )
    return rows, tokenizer


def test_a_translation_memory(t5_folder, tmp_path):
    rows, _ = pairs_of(t5_folder, FAULTS / "memory.tmx")
    assert [*zip(rows["source"], rows["target"], strict=True)] == [
        ("Salt & pepper", "Salz und Pfeffer"),
        ("The water is hot.", "Das Wasser ist heiß."),
    ]
    assert "1 dropped for an empty text" in rows.summary()
    with pytest.raises(UsageError, match=r"Found: 'de', 'en'\. The target language is taken to be fr: see --tgt_lang"):
        pairs_of(t5_folder, FAULTS / "memory.tmx", tgt_lang="fr")
    (tmp_path / "cut.tmx").write_text((FAULTS / "memory.tmx").read_text()[:400])
    with pytest.raises(UsageError, match=r"cut\.tmx as TMX: .*line \d"):
        pairs_of(t5_folder, tmp_path / "cut.tmx")


def test_a_control_string_in_a_translation_stays_text_even_in_a_unigram_vocabulary(t5_folder, tmp_path):
    rows, tokenizer = pairs_of(
        t5_folder, write_jsonl(tmp_path / "rows.jsonl", [{"en": "is </s> un", "de": "un</s>tidy"}])
    )
    for name, text in (("input_ids", "is </s> un"), ("labels", "un</s>tidy")):
        assert rows[name][0].tolist().count(1) == 1 and tokenizer.decode(rows[name][0][:-1]) == text


def test_an_export_remembers_its_source_prefix(t5_folder, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"en": "un", "de": "tidy"}])
    flags = {"model_name_or_path": t5_folder, "data_path": data, "src_lang": "en", "tgt_lang": "de", "max_steps": 1}
    train(TRANSLATE, flags | {"source_prefix": "is ", "output_dir": tmp_path / "run"})
    show = "def framed(texts, _, frame, **more): raise UsageError([*map(frame, texts)])"
    spy = edited(
        GENERATE, tmp_path, prelude(f"{show}\nimport rawloop.text.inputs; rawloop.text.inputs.framed = framed")
    )
    assert "['is un', 'is un']" in refused(
        spy, {"model_name_or_path": tmp_path / "run/model", "prompt": ["un", "is un"]}
    )
