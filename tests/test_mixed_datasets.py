"""The setting `datasets` in the text recipes, against plain PyTorch and against each dataset on its own."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
import yaml
from launch import CAUSAL_LM, DPO, GRPO, LOMO, REWARD_MODEL, TRANSLATE, logged, read_jsonl, refused, train
from text_cases import CASES, ROWS, load, mean_loss
from tiny import random_pairs, save_tiny, write_jsonl

import rawloop as rl
from rawloop import run
from rawloop.data.records import Source
from rawloop.recipes import causal_lm, dpo, grpo, lomo_finetune, tag_tokens, xla_finetune
from rawloop.recipes import classify as classify_recipe
from rawloop.text import choices, classify, lm_data, preferences, prompts, tagging

PAIRS = [(pair["zh"], pair["en"]) for pair in random_pairs(12, longest=6)]
CHATS = [{"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]} for a, b in PAIRS]
SHORT = {"mixed_precision": "no", "disable_dropout": True, "logging_steps": 1, "global_batch_size": 4, "max_steps": 3}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Chats, prose and a table, in the current folder."""
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "chats.jsonl", CHATS[:3])
    (tmp_path / "prose.txt").write_text("\n".join(" ".join(pair) for pair in PAIRS * 4))
    with (tmp_path / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("asked", "told"), *PAIRS])


def results(folder):
    return json.loads((folder / "results.json").read_text())


def both(path, **more):
    return {"data_path": str(path), "eval_data_path": str(path), **more}


def settings(recipe, datasets, *more):
    return run.parse_settings(recipe.Args, [f"--datasets={json.dumps(datasets)}", *more])


def summed_loss(model, tokens, labels):
    logits = model(torch.tensor(tokens[None]).long()).logits[0, :-1]
    return F.cross_entropy(logits, torch.tensor(labels[1:]).long(), reduction="sum"), int((labels[1:] != -100).sum())


def test_three_layouts_train_as_in_plain_pytorch_across_a_resume_on_other_ranks(files, llama, tmp_path):
    own = {"chats": {}, "prose": {}, "table": {"prompt_format": "{asked}:", "completion_format": " {told}"}}
    paths, shares = {"chats": "chats.jsonl", "prose": "prose.txt", "table": "table.csv"}, [3, 1, 2]
    datasets = {name: both(paths[name], weight=weight, **own[name]) for name, weight in zip(own, shares, strict=True)}
    (tmp_path / "mix.yaml").write_text(yaml.safe_dump({"datasets": datasets}))
    flags = SHORT | {"config": "mix.yaml", "model_name_or_path": llama, "output_dir": "run", "max_length": 64}
    flags |= {"global_batch_size": 6, "per_device_train_batch_size": 2, "max_steps": 5, "logging_steps": 2}
    flags |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    flags |= {"max_new_tokens": 2, "metric_for_best_model": "prose/loss"}
    output = train(CAUSAL_LM, flags | {"stop_after_step": 3}, ranks=2)  # between two lines of the log
    assert "after step 3" in train(CAUSAL_LM, flags | {"config": "run/run.yaml", "stop_after_step": "none"})

    alone = {name: lm_data.load_rows(paths[name], str(llama), max_length=64, **own[name])[0] for name in own}
    rows = [(name, *row) for name, one in alone.items() for row in zip(one["input_ids"], one["labels"], strict=True)]
    model, trained = transformers.AutoModelForCausalLM.from_pretrained(llama), dict.fromkeys(own, 0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(5):
        drawn = rl.mixed_rows(step, sizes=[*map(len, alone.values())], weights=shares, batch_size=6, seed=42)
        terms = [(rows[row][0], *summed_loss(model, *rows[row][1:])) for row in drawn]
        (sum(loss for _, loss, _ in terms) / sum(count for *_, count in terms)).backward()
        optimizer.step()
        optimizer.zero_grad()
        for name, _, count in terms:
            trained[name] += count
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), atol=1e-5, rtol=0)

    for (name, one), share in zip(alone.items(), shares, strict=True):
        assert logged(tmp_path / "run", f"{name}/rows") == [(step, step * share) for step in (2, 4, 5)]
        assert logged(tmp_path / "run", f"{name}/targets")[-1] == (5, trained[name])
        assert logged(tmp_path / "run", f"{name}/passes")[-1] == (5, 5 * share / len(one))
        losses, counts = zip(*(summed_loss(model, *row[1:]) for row in rows if row[0] == name), strict=True)
        assert results(tmp_path / "run")[f"eval_{name}/loss"] == pytest.approx(sum(losses).item() / sum(counts), 1e-5)
        assert f"  {name}: {len(one)} rows; {sum(counts)} trained tokens" in output
    assert f"chats: 50.0% of the rows, about 15 in 5 passes, with {trained['chats']} trained tokens" in output
    assert [row["dataset"] for row in read_jsonl(tmp_path / "run/predictions.jsonl")] == [row[0] for row in rows]

    datasets["prose"]["weight"] = 2
    message = refused(CAUSAL_LM, flags | {"datasets": json.dumps(datasets), "max_steps": 6})
    assert re.search("data_path: was .*prose at weight 1.* now .*prose at weight 2", message), message


def renamed(rows, **names):
    return [{names.get(name, name): value for name, value in row.items()} for row in rows]


@pytest.mark.parametrize("name", ["classify", "tag_tokens", "director"])
def test_each_datasets_loss_is_that_of_plain_pytorch(name, tmp_path):
    script, family, auto_class, terms, flags = CASES[name]
    auto_class, parts = getattr(transformers, auto_class), {"a": ROWS[:5], "b": ROWS[5:16]}
    columns = {key: value for key, value in flags.items() if key.endswith("_column")}
    a = both(write_jsonl(tmp_path / "a.jsonl", parts["a"]), weight=3, **columns)
    b = both(write_jsonl(tmp_path / "b.jsonl", renamed(parts["b"], text="said")), weight=1, **columns)
    flags = {key: value for key, value in flags.items() if key not in columns} | SHORT
    flags |= {"model_name_or_path": save_tiny(tmp_path / "start", family, auto_class), "output_dir": tmp_path / "run"}
    train(script, flags | {"datasets": json.dumps({"a": a, "b": b | {"text_column": "said"}})}, ranks=2)
    found, trained = results(tmp_path / "run"), load(tmp_path / "run/model", auto_class)
    for key, rows in {"a/loss": parts["a"], "b/loss": parts["b"], "loss": ROWS[:16]}.items():
        assert found[f"eval_{key}"] == pytest.approx(mean_loss(terms, *trained, rows).item(), rel=1e-4)
    assert logged(tmp_path / "run", "a/rows") == [(1, 3), (2, 6), (3, 9)]


def said(text, role):
    return [{"role": role, "content": text}]


PLAIN_PAIRS = [{"prompt": a, "chosen": f" {b}", "rejected": " ku ku ku"} for a, b in PAIRS[:3]]
CHAT_PAIRS = [{"prompt": said(a, "user"), "good": said(b, "assistant"), "bad": "ku ku ku"} for a, b in PAIRS[3:]]
PAIR_PARTS = {"a": (PLAIN_PAIRS, {}), "b": (CHAT_PAIRS, {"chosen_column": "good", "rejected_column": "bad"})}
QUESTIONS = [{"prompt": a, "choices": [b, "ku ku ku"], "label": 0} for a, b in PAIRS]
OTHERS = {
    "dpo": (DPO, PAIR_PARTS, {"learning_rate": 1e-2}),
    "reward_model": (REWARD_MODEL, PAIR_PARTS, {}),
    "lomo": (
        LOMO,
        {"a": (QUESTIONS[:3], {}), "b": (renamed(QUESTIONS[3:], prompt="q"), {"question_format": "{q}?"})},
        {"mixed_precision": None},
    ),
    "translation": (
        TRANSLATE,
        {"a": (random_pairs(3, 6), {}), "b": (renamed(random_pairs(9, 6, 1), en="out"), {"target_column": "out"})},
        {"predict_with_generate": False},
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_a_datasets_loss_is_what_it_scores_alone(name, llama, mbart_folder, tmp_path):
    script, parts, flags = OTHERS[name]
    paths = {key: write_jsonl(tmp_path / f"{key}.jsonl", rows) for key, (rows, _) in parts.items()}
    datasets = {key: both(paths[key], weight=weight, **parts[key][1]) for key, weight in (("a", 3), ("b", 1))}
    start = mbart_folder if name == "translation" else llama
    mixed = {"model_name_or_path": start, "datasets": json.dumps(datasets), "output_dir": tmp_path / "run"}
    output = train(script, SHORT | flags | mixed | {"max_steps": 4})
    assert logged(tmp_path / "run", "b/rows")[-1] == (4, 4)
    # The run is longer than the data, and still reaches only four pairs of b.
    assert name != "dpo" or "log-probabilities for 7 pairs" in output

    alone = {"model_name_or_path": tmp_path / "run/model", "eval_data_path": paths["b"], "do_train": False}
    alone["mixed_precision"] = SHORT["mixed_precision"]
    train(script, flags | alone | parts["b"][1] | {"output_dir": tmp_path / "alone"})
    found = results(tmp_path / "run")
    assert found["eval_b/loss"] == pytest.approx(results(tmp_path / "alone")["eval_loss"], rel=1e-4)
    assert found["eval_a/loss"] != pytest.approx(found["eval_b/loss"], rel=1e-3)


def test_grpo_reports_each_datasets_reward(tmp_path):
    shutil.copytree(GRPO.parents[1] / "tests/released/inputs/digits", tmp_path / "model")
    rows = read_jsonl(GRPO.parents[1] / "tests/released/inputs/digits.jsonl")
    datasets = {"a": both(write_jsonl(tmp_path / "a.jsonl", rows[:6]), weight=1)}
    datasets["b"] = both(write_jsonl(tmp_path / "b.jsonl", renamed(rows[6:], prompt="q")), weight=3, prompt_column="q")
    flags = SHORT | {"model_name_or_path": tmp_path / "model", "max_new_tokens": 3, "output_dir": tmp_path / "run"}
    train(GRPO, flags | {"datasets": json.dumps(datasets), "num_generations": 16})
    predictions = read_jsonl(tmp_path / "run/predictions.jsonl")
    for name, own in (("a", predictions[:6]), ("b", predictions[6:])):
        for figure in ("reward", "length"):
            assert results(tmp_path / "run")[f"eval_{name}/{figure}"] == np.mean([row[figure] for row in own])
    assert logged(tmp_path / "run", "b/rows") == [(1, 3), (2, 6), (3, 9)]


def test_only_the_chats_of_a_mix_get_the_template(llama, tmp_path, capsys):
    paths = {key: str(write_jsonl(tmp_path / f"{key}.jsonl", rows)) for key, (rows, _) in PAIR_PARTS.items()}
    datasets = {key: {"data_path": paths[key], **own} for key, (_, own) in PAIR_PARTS.items()}
    common = {"model_name_or_path": str(llama), "eval_fraction": 0}
    mixed, _, tokenizer, _ = preferences.load_data(dpo.Args(datasets=datasets, **common))
    alone = [preferences.load_data(dpo.Args(**entry, **common))[0] for entry in datasets.values()]
    assert [row.tolist() for row in mixed["input_ids"]] == [row.tolist() for one in alone for row in one["input_ids"]]
    preferences.preview(mixed, tokenizer)
    plain, chats = capsys.readouterr().out.partition("=== a ===")[2].split("=== b ===")
    assert "assistant" in chats.lower() and "assistant" not in plain.lower() and "3 rows" in plain
    datasets = {key: {"data_path": path} for key, path in paths.items()}
    asked, *_ = prompts.load_data(grpo.Args(datasets=datasets, **common), max_new_tokens=4)
    assert ["assistant" in tokenizer.decode(row).lower() for row in asked["input_ids"]] == [False] * 3 + [True] * 9


def test_mixed_rows_read_as_any_rows_and_copy_no_tokens(files, llama):
    args = settings(causal_lm, {"chats": {"data_path": "chats.jsonl"}}, "--data_path=prose.txt", "--max_length=64")
    mixed, *_ = lm_data.load_data(args)
    assert mixed.mix.names == ["chats", "data"] and mixed.mix.weights is None
    for source, first in zip(mixed.mix.sources, (0, 3), strict=True):
        assert np.shares_memory(mixed["input_ids"][first], source["input_ids"].values)
    assert len(mixed["branches"][-1]) == 0 and mixed["example"][-1] == ""
    some = mixed.select(np.array([4, 0, 3])).select(np.array([1, 0]))
    assert [row.tolist() for row in some["labels"]] == [mixed["labels"][row].tolist() for row in (0, 4)]
    assert some["targets"].scalars().tolist() == [mixed["targets"][row][0] for row in (0, 4)]
    assert some["input_ids"].lengths().tolist() == [len(mixed["input_ids"][row]) for row in (0, 4)]
    everything = lm_data.train_on_everything(mixed)
    assert everything.mix.tokens.tolist() == (mixed["input_ids"].lengths() - 1).tolist() != mixed.mix.tokens.tolist()


def test_each_dataset_is_held_out_on_its_own(files, capsys):
    table = {"data_path": "table.csv", "text_format": "{asked}"}
    datasets = {"half": table | {"eval_fraction": 0.5}, "usual": table, "none": table | {"eval_fraction": 0}}
    datasets["test"] = {"eval_data_path": "chats.jsonl"}
    rows, held, *_ = lm_data.load_data(settings(causal_lm, datasets, "--eval_fraction=0.25"))
    assert (rows.mix.names, rows.mix.sizes) == (["half", "usual", "none"], [6, 9, 12])
    assert (held.mix.names, held.mix.sizes) == (["half", "usual", "test"], [6, 3, 3])
    assert lm_data.load_data(settings(causal_lm, datasets))[1].mix.names == ["half", "test"]
    assert capsys.readouterr().out.count("too few to hold any out") == 1


def test_datasets_that_number_their_classes_differently_agree_by_name(tmp_path, capsys):
    datasets = pytest.importorskip("datasets")
    entries = {}
    for name, classes in {"a": ["bad", "good"], "b": ["good", "so-so", "bad"]}.items():
        features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=classes))
        table = datasets.Dataset.from_dict({"text": classes, "label": [*range(len(classes))]}, features)
        table.to_parquet(tmp_path / f"{name}.parquet")
        entries[name] = {"data_path": str(tmp_path / f"{name}.parquet")}
    for more in ([], ["--label_names=so-so,good,bad"]):
        rows, _, _, config = classify.load_data(settings(classify_recipe, entries, *more))
        assert [config.id2label[label] for (label,) in rows["labels"]] == [*rows["text"]]

    for name, labels in {"a": ["bad", "good"], "b": [0, 1]}.items():
        path = write_jsonl(tmp_path / f"{name}.jsonl", [{"text": "ba", "label": label} for label in labels])
        entries[name] = {"data_path": str(path)}
    assert classify.load_data(settings(classify_recipe, entries, "--label_names=bad,good"))[3].num_labels == 2
    assert "warning" not in capsys.readouterr().out
    classify.load_data(settings(classify_recipe, entries))
    assert "labels are numbers and others' names" in capsys.readouterr().out


def test_spans_mix_only_with_tags_of_two_classes(tmp_path):
    def load(tags):
        words = write_jsonl(tmp_path / "words.jsonl", [{"tokens": ["ba", "be", "bi"], "tags": tags}])
        spans = write_jsonl(tmp_path / "spans.jsonl", [{"text": "ba be bi", "spans": [[3, 5]]}])
        return tagging.load_data(settings(tag_tokens, {"words": both(words), "spans": both(spans)}))[0]

    by_word, by_span = load(["O", "NAME", "O"])["labels"]
    assert by_word.tolist() == by_span.tolist() == [-100, 0, 1, 0, -100]
    with pytest.raises(rl.UsageError, match="Spans have two classes"):
        load(["O", "NAME", "PLACE"])


CHAT_FILE = {"data_path": "chats.jsonl"}
MISTAKES = [
    ({"a": CHAT_FILE | {"wieght": 1}}, [], r"datasets.a: wieght .* Did you mean weight"),
    ({"a": CHAT_FILE | {"max_length": 9}}, [], r"datasets.a: max_length is not a setting of this dataset. It takes"),
    ({"a": CHAT_FILE | {"weight": 0}}, [], r"datasets.a: weight must be at least"),
    ({"a": CHAT_FILE | {"weight": "much"}}, [], r"datasets.a: weight must be a number"),
    ({"a": CHAT_FILE | {"weight": 1}, "b": CHAT_FILE}, [], "b has none"),
    ({"a": CHAT_FILE | {"weight": 1}}, ["--data_path=prose.txt"], "data has none"),
    ({"a": CHAT_FILE, "b": {"eval_data_path": "prose.txt", "weight": 1}}, [], "datasets.b: a weight has no effect"),
    ({"a": "chats.jsonl"}, [], "datasets.a: it must be a section"),
    ({"": CHAT_FILE}, [], "needs a name"),
    ({"a": {"weight": 1}}, [], "datasets.a: it needs a data_path"),
    ({"a": {"eval_data_path": "chats.jsonl"}}, [], "No dataset has a data_path"),
    ({"data": CHAT_FILE}, ["--data_path=prose.txt"], "has one already"),
    ({"a": CHAT_FILE}, ["--layout=messages"], "--layout has no effect without --data_path"),
    ({"a": CHAT_FILE | {"prompt_format": "{x}"}}, [], "datasets.a: --prompt_format and --completion_format go"),
    ({"a": CHAT_FILE, "b": {"data_path": "table.csv"}}, [], "datasets.b: Cannot tell what to train on"),
    ({"a": CHAT_FILE, "b": {"data_path": "gone.jsonl"}}, [], "datasets.b: .*gone.jsonl"),
    ({}, ["--data_path=prose.txt", "--weight=2"], "--weight has no effect without --datasets"),
]


@pytest.mark.parametrize(("datasets", "more", "message"), MISTAKES)
def test_a_mistake_names_its_dataset(datasets, more, message, files):
    with pytest.raises(rl.UsageError, match=message):
        lm_data.load_data(settings(causal_lm, datasets, *more))


def test_datasets_are_refused_where_the_rows_do_not_come_from_them(files):
    args = settings(causal_lm, {"a": CHAT_FILE})
    rows, *_ = lm_data.load_data(args, sources=[Source("own", records=CHATS), None])
    with pytest.raises(rl.UsageError, match="--datasets has no effect here"):
        run.plan_run(args, str(CAUSAL_LM), train=rows, valid=None, metrics=[])


def test_multiple_choice_trains_beside_prose_but_is_scored_alone(files, llama, tmp_path):
    def held_out(prose):
        datasets = {"quiz": both(write_jsonl(tmp_path / "quiz.jsonl", QUESTIONS)), "prose": prose}
        args = settings(lomo_finetune, datasets, f"--model_name_or_path={llama}", "--length_normalization")
        _, valid, tokenizer, config = lomo_finetune.load_data(args)
        return choices.with_choice_tokens(valid, args, tokenizer, config)

    assert len(held_out({"data_path": "prose.txt", "eval_fraction": 0})["choice_tokens"]) == len(QUESTIONS)
    with pytest.raises(rl.UsageError, match=r"datasets\.prose cannot be scored beside multiple choice"):
        held_out(both("prose.txt"))


def test_lomo_has_no_ceiling_on_tokens_because_its_step_is_never_cut():
    with pytest.raises(rl.UsageError, match="--per_device_max_tokens is not a setting"):
        run.parse_settings(lomo_finetune.Args, ["--per_device_max_tokens=64"])


@pytest.mark.parametrize("name", ["classify", "tag_tokens"])
def test_the_xla_recipes_loss_gives_each_rows_own_on_a_cpu(name, tmp_path):
    """Only its flags, its rows and its loss module, which need no torch_xla."""
    _, family, auto_class, terms, flags = CASES[name]
    start = save_tiny(tmp_path / "start", family, getattr(transformers, auto_class))
    columns = {key: value for key, value in flags.items() if key.endswith("_column")}
    parts = {"a": ROWS[:2], "b": ROWS[2:5]}
    datasets = {key: both(write_jsonl(tmp_path / f"{key}.jsonl", rows), **columns) for key, rows in parts.items()}
    argv = [f"--task={name}", f"--model_name_or_path={start}", "--class_weights=1,3"]
    args = xla_finetune.parse_args([*argv, f"--datasets={json.dumps(datasets)}"])
    _, valid, tokenizer, config = xla_finetune.TASKS[name].load_data(args)
    model = getattr(transformers, auto_class).from_pretrained(start, config=config)
    net, _ = xla_finetune.build_loss(args, model)
    losses, _ = net.eval()(xla_finetune.pad_rows(valid, range(5), (6, 96), config, labels=net.labels))
    expected = [terms(model, tokenizer, row, None)[0].item() for row in ROWS[:5]]
    assert losses.tolist() == pytest.approx([*expected, 0], rel=1e-4)
