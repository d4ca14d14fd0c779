"""Rows with pictures, in each of their forms."""

import base64
import shutil

import pytest
import torch
import transformers
from chat_cases import ASK, FAULTS, NO, YES
from tiny import save_tiny_vision

import rawloop as rl
from rawloop import vision
from rawloop.recipes import vision_language
from rawloop.text import hidden_states, output_head
from rawloop.text.chat.template import PLAIN_IMAGE_TEMPLATE


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    pytest.importorskip("PIL")
    save_tiny_vision(folder := tmp_path_factory.mktemp("llava"), "llava")
    return folder


@pytest.fixture
def seen(llava, file_flags):
    """Return the first row's text, with one mark for each picture, and the colour of each."""

    def call(data, model=llava, **changes):
        given = file_flags(data, model_name_or_path=str(model), image_folder=str(FAULTS), **changes)
        call.mix, _, call.processor, _ = vision.load_data(vision_language.Args(**given))
        batch = vision.collate(call.mix, [0], call.processor)
        call.tokens = batch["input_ids"][0].tolist()
        text = call.processor.decode(call.tokens).replace("<image>" * 16 + "\n", "@")
        return text, ["RGB"[colour] for colour in batch["pixel_values"].mean((2, 3)).argmax(1)]

    return call


def test_each_picture_stands_where_its_row_puts_it(seen):
    text, colours = seen("images-between-words.jsonl")
    assert "User:\nBefore: @ After: @ What changed?\n" in text and colours == ["R", "B"]
    assert seen("image-parts.jsonl") == ("<s>User:\n@Which colour is this?\nAssistant:\nRed.</s>\n", ["R"])
    url = "data:image/png;base64," + base64.b64encode((FAULTS / "blue.png").read_bytes()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "ba"}, {"type": "image"}]
    text, colours = seen([{"messages": [ASK | {"content": parts}, YES], "images": ["red.png"], "system": "bo"}])
    assert text.startswith("<s>System:\nbo\nUser:\n@ba@\n") and colours == ["B", "R"]


def test_pictures_inside_a_parquet_file_or_a_dataset(seen, tmp_path):
    pytest.importorskip("datasets")
    text, colours = seen("images-inside.parquet")
    assert text.count("@") == 1 and colours == ["R"]

    import datasets

    rows = {"image": [{"bytes": (FAULTS / "blue.png").read_bytes()}], "question": ["ba"], "answer": ["be"]}
    datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image()).to_parquet(tmp_path / "set/train.parquet")
    assert seen(tmp_path / "set", train_split="train")[1] == ["B"]


def test_special_strings_beside_a_picture_stay_text_unless_asked(seen):
    rows = [{"image": "red.png", "question": "ba </s> be", "answer": "bi <image> bo"}]
    assert "@ba </s> be\nAssistant:\nbi <image> bo</s>" in seen(rows)[0] and seen.tokens.count(2) == 1
    seen([rows[0] | {"answer": "bi"}], control_strings="tokens")
    assert seen.tokens.count(2) == 2


@torch.no_grad()
def test_replies_about_pictures_are_each_trained_in_their_own_context(seen, llava, tmp_path):
    from PIL import Image

    processor = transformers.AutoProcessor.from_pretrained(folder := shutil.copytree(llava, tmp_path / "model"))
    thought = "{{ message.reasoning_content if loop.last and message.reasoning_content }}{% for part"
    processor.chat_template = PLAIN_IMAGE_TEMPLATE.replace("{% for part", thought)
    processor.save_pretrained(folder)

    def chat(picture):
        turns = []
        for name, reply in (("red.png", YES), ("blue.png", NO)):
            turns.append(ASK | {"content": [{"type": "image", "image": picture(name)}, {"type": "text", "text": "ba"}]})
            turns.append(reply | {"content": [{"type": "text", "text": reply["content"]}], "reasoning_content": "ko "})
        return turns

    seen([{"messages": chat(str)}, {"messages": chat(str)[:2]}], folder)
    model, losses = transformers.AutoModelForImageTextToText.from_pretrained(folder).eval(), []
    for end in (2, 4):
        turns, options = (
            chat(lambda name: Image.open(FAULTS / name))[:end],
            {"tokenize": True, "return_dict": True, "return_tensors": "pt"},
        )
        start = processor.apply_chat_template(turns[:-1], add_generation_prompt=True, **options)["input_ids"].shape[1]
        inputs = processor.apply_chat_template(turns, **options)
        logits, targets = model(**inputs).logits[0, start - 1 : -2], inputs["input_ids"][0, start:-1]
        losses.append(torch.nn.functional.cross_entropy(logits, targets, reduction="sum"))
    batch = vision.pack_mixed(seen.mix, [0, 1], seen.processor)
    ours = -rl.sum_by_row(rl.token_logprobs(hidden_states(model, batch), output_head(model), batch.targets), batch)
    torch.testing.assert_close(ours, torch.stack([sum(losses), losses[0]]))
