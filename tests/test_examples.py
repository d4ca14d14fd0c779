"""Examples keep the form that stored runs know them by, and vision's loader does what the text recipes' does."""

import json

import pytest
import transformers
from safetensors.torch import load_file, save_file
from tiny import save_tiny_vision, write_jsonl

from rawloop import UsageError, vision
from rawloop.recipes import vision_language
from rawloop.text.chat.example import Example, completing, dumps, from_texts, from_tokens, loads, one_ending

ASK, YES, NO = (
    {"role": role, "content": text} for role, text in (("user", "好"), ("assistant", "y"), ("assistant", "n"))
)
STORED = [
    (completing("好"), [["好", True, True]]),
    (completing("a", "b"), [["a", False, False], ["b", True, True]]),
    (one_ending([YES | {"unfinished": True}]), [["y", True, False]]),
    (from_tokens([1, 2], [-100, 2]), [[1, 2], [-100, 2]]),
    (one_ending([ASK, YES], {}), [ASK, YES]),
    (one_ending([ASK, YES], {"enable_thinking": False}), {"messages": [ASK, YES], "enable_thinking": False}),
    (from_texts("a"), {"texts": ["a"]}),
    (from_texts("a", "ab", "ac"), {"texts": ["a", "ab", "ac"]}),
    (Example([ASK], [], True), {"chats": [[ASK]], "tools": None}),
    (Example([ASK], [[ASK, YES], [ASK, NO]], True), {"chats": [[ASK], [ASK, YES], [ASK, NO]], "tools": None}),
]


@pytest.mark.parametrize(("example", "stored"), STORED)
def test_an_example_is_stored_as_the_digests_of_released_runs_have_it(example, stored):
    text = json.dumps(stored, ensure_ascii=False)
    assert dumps(example) == text == dumps(loads(text))
    assert (len(loads(text).prompt), loads(text).is_chat) == (len(example.prompt), example.is_chat)


def test_a_reply_that_is_only_read_belongs_to_the_prompt():
    assert one_ending([ASK, NO | {"weight": 0}, ASK, YES], {}).prompt == [ASK, NO | {"weight": 0}, ASK]


@pytest.fixture
def llava(tmp_path):
    save_tiny_vision(tmp_path / "llava", "llava")
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"question": "ba", "answer": "be"}])
    return {"model_name_or_path": str(tmp_path / "llava"), "data_path": str(rows)}


def test_a_model_for_pictures_stops_after_a_tool_call_as_after_a_reply(llava):
    processor = transformers.AutoProcessor.from_pretrained(llava["model_name_or_path"])
    processor.chat_template = (
        "{% for turn in messages %}{{ turn.role }}: {% for part in turn.content or [] %}{{ part.text }}{% endfor %}"
        "{% if turn.tool_calls %}{{ turn.tool_calls | tojson }}<end_of_utterance>"
        "{% elif turn.role == 'assistant' %}</s>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    processor.save_pretrained(llava["model_name_or_path"])
    args = vision_language.Args(**llava)
    *_, processor, config = vision.load_data(args)
    stops = vision.load_model(args, config, processor).generation_config.eos_token_id
    assert processor.tokenizer.convert_ids_to_tokens(stops) == ["</s>", "<end_of_utterance>"]


def test_a_base_that_lacks_a_tensor_is_evaluated_only_with_a_checkpoint(llava, tmp_path):
    weights = load_file(path := tmp_path / "llava/model.safetensors")
    save_file({name: weight.clone() for name, weight in weights.items() if "linear_1.weight" not in name}, path)
    args = vision_language.Args(**llava, do_train=False)
    *_, processor, config = vision.load_data(args)
    with pytest.raises(UsageError, match=r"has no trained .*linear_1\.weight"):
        vision.load_model(args, config, processor)
    model = vision.load_model(args, config, processor, has_checkpoint=True)
    assert model.model.multi_modal_projector.linear_1.weight.isfinite().all()
