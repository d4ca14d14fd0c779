"""The vision-language recipe, against plain transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
import own_vision
import pytest
import torch
import transformers
import yaml
from edits import before, edited
from launch import VISION, logged, read_jsonl, refused, train, weights
from PIL import Image
from recipe_cases import ASKED_AND_TOLD, QUESTIONS, TEXTS, vision_flags
from safetensors.torch import load_file
from tiny import write_jsonl
from variants import swept

from rawloop import UsageError, mixed_rows, vision
from rawloop.data.cache import cache_dir
from rawloop.recipes.vision_language import Args
from rawloop.run.sections import parse_sections
from rawloop.vision.flags import MODEL_SECTION, DatasetFlags, dataset_flags
from rawloop.vision.images import read_image


@pytest.fixture
def base(vision_folder):
    return vision_folder


@pytest.fixture
def flags(base, tmp_path):
    return vision_flags(base, tmp_path)


def parse(*argv):
    return parse_sections(Args, DatasetFlags, MODEL_SECTION, [*map(str, argv)])


def plain_terms(model, processor, row, folder):
    """The summed loss of the answer and its end token, by transformers alone."""
    image = [{"type": "image", "image": Image.open(folder / row["image"])}] if "image" in row else []
    asked = [{"role": "user", "content": [*image, {"type": "text", "text": row.get("question") or row["prompt"]}]}]
    told = [{"role": "assistant", "content": [{"type": "text", "text": row.get("answer") or row["completion"]}]}]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    start = processor.apply_chat_template(asked, add_generation_prompt=True, **options)["input_ids"].shape[1]
    inputs = processor.apply_chat_template(asked + told, **options)
    labels = inputs["input_ids"].clone()
    labels[:, :start] = labels[:, -1] = -100  # the last is the line break after the end token
    count = int((labels != -100).sum())
    return model(**inputs, labels=labels).loss * count, count


@pytest.mark.parametrize(
    ("family", "ranks", "changes"),
    [
        swept("llava", 1, {"global_batch_size": 6}),
        ("llava", 2, {"gradient_checkpointing": True}),
        ("llava", 2, {"fsdp": True, "global_batch_size": 2}),  # some steps have no image at all
        ("idefics3", 1, {"global_batch_size": 9}),
        ("idefics3", 3, {"fsdp": True, "dataloader_num_workers": 1}),
    ],
    ids=str,
)
def test_the_update_and_the_evaluation_equal_a_plain_loop(family, ranks, changes, flags, base, tmp_path):
    flags |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    flags |= {"disable_dropout": True, "model_name_or_path": base / family, "per_device_eval_batch_size": 2}
    options = [f"datasets.{name}.eval_data_path={base / name}.jsonl" for name in ("questions", "texts")]
    train(VISION, flags | changes | {"options": options}, ranks)

    model = transformers.AutoModelForImageTextToText.from_pretrained(base / family).eval()
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "run/model")

    def mean_loss(rows):
        losses, counts = zip(*(plain_terms(model, processor, row, base) for row in rows), strict=True)
        return sum(losses) / sum(counts), sum(counts)

    optimizer, size, seen = torch.optim.SGD(model.parameters(), lr=0.1), changes.get("global_batch_size", 3), []
    for step in range(4):
        rows = [
            (QUESTIONS + TEXTS)[row] for row in mixed_rows(step, sizes=[5, 9], weights=[1, 2], batch_size=size, seed=42)
        ]
        loss, _ = mean_loss(rows)
        assert logged(tmp_path / "run", "loss")[step][1] == pytest.approx(loss.item(), rel=1e-4)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen += [row for row in rows if "image" in row]
    trained = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "run/model")
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), atol=1e-5, rtol=1e-4)

    *_, last, evaluation = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert [last[f"questions/{name}"] for name in ("rows", "targets", "passes")] == [
        len(seen),
        mean_loss(seen)[1],
        len(seen) / 5,
    ]
    for name, rows in {"": QUESTIONS + TEXTS, "questions/": QUESTIONS, "texts/": TEXTS}.items():
        assert evaluation[f"eval_{name}loss"] == pytest.approx(mean_loss(rows)[0].item(), rel=1e-4)
    predictions = read_jsonl(tmp_path / "run/predictions.jsonl")
    assert [row["targets"] for row in predictions] == [len(told.split()) + 1 for _, told in ASKED_AND_TOLD]


def test_the_two_stages_and_frozen_parts_get_no_state_and_no_backward(base, tmp_path):
    spy = 'model.model.vision_model.register_forward_hook(lambda _, a, out: print("graph", out[0].requires_grad))'
    flags = {"data_path": base / "questions.jsonl", "global_batch_size": 2, "max_steps": 2, "learning_rate": 0.01}
    first = flags | {"config": "vlm-connector", "model_name_or_path": base / "idefics3", "gradient_checkpointing": True}
    output = train(edited(VISION, tmp_path, before("GradScaler", spy)), first, cwd=tmp_path)
    assert "graph False" in output and "graph True" not in output and "vision_model 0 of" in output
    start, connector = weights(base / "idefics3"), weights(tmp_path / "runs/vlm-connector/model")
    moved = {name for name in start if not torch.equal(start[name], connector[name])}
    assert moved and all(".connector." in name for name in moved)
    assert all(
        ".connector." in name for name in load_file(tmp_path / "runs/vlm-connector/checkpoint-2/state.safetensors")
    )

    train(VISION, flags | {"config": "vlm-instruct", "options": ["model.lr_scales.*.connector.*=0"]}, cwd=tmp_path)
    tuned = weights(tmp_path / "runs/vlm-instruct/model")
    assert {name for name in start if torch.equal(tuned[name], connector[name])} == moved


OWN = """
model: {target: own_vision.Model, width: 4}
datasets:
  seen:
    train_dataset: {target: own_vision.items, size: 3, pixels: true}
    eval_dataset: {target: own_vision.items, size: 2, pixels: true}
    collator: {target: own_vision.Collator}
  read:
    train_dataset: {target: own_vision.items, size: 8}
    collator: {target: own_vision.Collator}
run: {global_batch_size: 4, max_steps: 4, mixed_precision: no, weight_decay: 0.1}
"""


@pytest.mark.parametrize(("ranks", "fsdp"), [swept(1, False), (2, False), (3, True)])
def test_the_users_own_model_datasets_and_groups(ranks, fsdp, tmp_path):
    (tmp_path / "own.yaml").write_text(OWN)
    flags = {
        "config": tmp_path / "own.yaml",
        "options": ["model.width", "8"],
        "output_dir": tmp_path / "run",
        "fsdp": fsdp,
    }
    flags |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    train(VISION, flags, ranks, cwd=Path(__file__).parent)

    torch.manual_seed(42)
    model, items = own_vision.Model(8), own_vision.items(3, pixels=True) + own_vision.items(8)

    def mean_loss(rows):
        batches = [own_vision.Collator()([row]) for row in rows]
        count = sum(batch.pop("targets") for batch in batches)
        return sum(model(**batch) for batch in batches) / count

    text, visual = (list(group["params"]) for group in model.param_groups())
    optimizer = torch.optim.SGD([{"params": text, "weight_decay": 0.1}, {"params": visual, "lr": 0.3}], lr=0.1)
    for step in range(4):
        mean_loss([items[row] for row in mixed_rows(step, sizes=[3, 8], batch_size=4, seed=42)]).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(weights(tmp_path / "run/model"), dict(model.state_dict()))
    expected = mean_loss(own_vision.items(2, pixels=True)).item()
    assert logged(tmp_path / "run", "eval_seen/loss") == [(4, pytest.approx(expected, rel=1e-5))]


def trained_text(base, tmp_path, rows, *argv, family="llava"):
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    mix, _, processor, _ = vision.load_data(
        parse("--pretrained", base / family, "--data_path", data, "--image_folder", base, *argv)
    )
    source = mix.sources[0]
    return source, [processor.decode(labels[labels >= 0].tolist()) for labels in source["labels"]]


@pytest.mark.parametrize("family", ["llava", "idefics3"])
def test_only_replies_and_their_end_token_are_trained(family, base, tmp_path):
    def chat(*texts):
        return [{"from": ("human", "gpt")[at % 2], "value": text} for at, text in enumerate(texts)]

    rows = [
        {"conversations": chat("ba", "be")},
        {"conversations": chat("<image>\nba", "bi", "bo", "bu"), "image": "0.png"},
        {"conversations": chat("<image>", "da", "da <image>", "de"), "image": ["1.png", "4.png"]},
    ]
    source, trained = trained_text(base, tmp_path, rows, family=family)
    assert trained == ["be</s>", "bi</s>bu</s>", "da</s>de</s>"]
    assert json.loads(source["example"][1])[0] == {"role": "user", "content": "ba", "images": 1}


def test_captions_named_columns_and_answers_that_are_numbers(base, tmp_path):
    assert trained_text(base, tmp_path, [{"image": "0.png", "caption": "ba be"}])[1] == ["ba be</s>"]
    names = ["--image_column", "scan", "--question_column", "q", "--answer_column", "a.0"]
    source, trained = trained_text(base, tmp_path, [{"scan": "0.png", "q": "ba", "a": [4]}], *names)
    assert trained == ["4</s>"] and source["file"][0].endswith("0.png")


def test_bad_images_are_named_and_no_cut_goes_through_an_image(base, tmp_path, capsys):
    (tmp_path / "torn.png").write_bytes((base / "4.png").read_bytes()[:900])
    rows = [
        QUESTIONS[0] | {"image": name, "question": "ba", "answer": "be " * 30}
        for name in ("0.png", "gone.png", str(tmp_path / "torn.png"))
    ]
    rows.append(rows[0] | {"image": ["0.png", "1.png", "2.png"]})
    source, _ = trained_text(base, tmp_path, rows, "--max_length", 48)
    assert source.counts == {
        "cut to 48 tokens": 1,
        "dropped for a corrupt image": 1,
        "dropped for a missing image": 1,
        "dropped because 48 tokens would cut through an image": 1,
    }
    named = capsys.readouterr().out
    assert "gone.png: No such file" in named and "torn.png: image file is truncated" in named
    flags = {"pretrained": base / "llava", "data_path": tmp_path / "rows.jsonl", "image_folder": base, "max_length": 48}
    train(VISION, flags | {"max_steps": 1, "global_batch_size": 1, "output_dir": tmp_path / "run"})
    assert logged(tmp_path / "run", "targets") == [(1, source["targets"][0][0])]


def test_images_come_out_as_a_viewer_shows_them(tmp_path):
    def corner(image, name, **options):
        image.save(tmp_path / name, **options)
        return read_image(tmp_path / name).getpixel((0, 0))

    assert corner(Image.new("L", (4, 4), 90), "grey.png") == (90, 90, 90)
    assert corner(Image.fromarray(np.full((4, 4), 90 * 257, np.uint16)), "deep.png") == (90, 90, 90)
    assert corner(Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "ink.jpg") == (0, 255, 255)
    assert corner(Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "clear.png") == (255, 255, 255)
    assert corner(Image.new("P", (4, 4), 0), "clear.gif", transparency=0) == (255, 255, 255)
    sideways, exif = Image.new("RGB", (4, 2)), Image.Exif()
    sideways.putpixel((0, 1), (255, 0, 0))
    exif[0x0112] = 6  # to be turned a quarter clockwise
    assert corner(sideways, "turned.png", exif=exif) == (255, 0, 0) and read_image(tmp_path / "turned.png").size == (
        2,
        4,
    )


def test_options_overrule_the_file_and_flags_overrule_both(flags):
    options = ["run.seed=1", "run.learning_rate=3e-4", "datasets.texts.weight=7", "model.freeze=[a, b]"]
    options += ["datasets.texts.prompt_format={prompt}", "datasets.texts.answer_column=007"]
    args = parse("--config", flags["cfg-path"], "--options", *options, "--seed", 2)
    assert (args.seed, args.learning_rate, args.max_steps, args.freeze) == (2, 3e-4, 4, ("a", "b"))
    texts = yaml.safe_load(args.describe())["datasets"]["texts"]
    assert (texts["weight"], texts["prompt_format"], texts["answer_column"]) == (7, "{prompt}", "007")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("rum.seed=1", "rum.seed must begin with"),
        ("run.sead=1", "Did you mean seed"),
        ("datasets.texts.wieght=1", "datasets.texts: .*Did you mean weight"),
        ("datasets.texts.weight=", "texts has none"),
        ("datasets.text.weight=1", "datasets.text needs a data_path"),
        ("datasets.texts=1", "must be a section"),
        ("run.seed", "--options takes"),
    ],
)
def test_a_wrong_option_is_named(option, message, flags):
    with pytest.raises(UsageError, match=message):
        parse("--config", flags["cfg-path"], "--options", option)


def test_a_pattern_that_matches_nothing_is_an_error(flags):
    assert "No parameter name matches *eye*. They begin with model.vision_tower" in refused(
        VISION, flags | {"freeze": "*eye*"}
    )


def test_datasets_given_as_one_flag_are_checked_too():
    assert dataset_flags(parse("--datasets={a: {data_path: a.csv, answer_column: 1}}"))["a"].answer_column == "1"
    with pytest.raises(UsageError, match=r"datasets\.a: wieght .*Did you mean weight"):
        parse("--datasets={a: {data_path: a.csv, wieght: 1}}")


def test_no_model_and_preview_need_no_weights_and_write_nothing(flags, base, tmp_path):
    shutil.copytree(base / "llava", tmp_path / "light", ignore=shutil.ignore_patterns("*.safetensors"))
    flags |= {"model_name_or_path": tmp_path / "light"}
    assert train(VISION, flags | {"no_model": True}, ranks=2).count("rows a second") == 1
    assert f"[[{TEXTS[0]['completion']}</s>]]" in train(VISION, flags | {"preview": True})
    assert not flags["output_dir"].exists()


@pytest.mark.slow
def test_with_no_arguments_it_answers_from_the_picture(tmp_path):
    train(VISION, {}, cwd=tmp_path)
    (run,) = tmp_path.glob("runs/*")
    assert json.loads((run / "results.json").read_text())["eval_questions/accuracy"] > 0.9
    assert [row["text"] == row["answer"] for row in read_jsonl(run / "samples.jsonl")][-4:].count(True) >= 3

    rows = json.loads((cache_dir() / "pictures-1/questions.json").read_text())[:300]
    shuffled = write_jsonl(
        tmp_path / "shuffled.jsonl", [row | {"image": rows[at - 1]["image"]} for at, row in enumerate(rows)]
    )
    flags = {"pretrained": run / "model", "eval_data_path": shuffled, "image_folder": cache_dir() / "pictures-1"}
    train(VISION, flags | {"do_train": False, "output_dir": tmp_path / "shuffled"})
    assert 0.32 < json.loads((tmp_path / "shuffled/results.json").read_text())["eval_accuracy"] < 0.52  # chance is 0.42
