"""Chats, completions and prose as people write them: a language model trains on what each one means."""

import pytest
import torch
import transformers
from chat_cases import ASK, END, FAULTS, FRENCH, asking, template, trained
from launch import CAUSAL_LM, logged, read_jsonl, train
from tiny import byte_tokenizer, save_model, save_tiny, sentencepiece_tokenizer, write_jsonl

from rawloop import UsageError
from rawloop.recipes import causal_lm, mbart_translate
from rawloop.text import classify, lm_data, translation
from rawloop.text.chat.control import AS_TEXT, AS_TOKENS, control_strings

CALL = '<tool_call>\n{"name": "tide_at", "arguments": {"port": "Brest"}}\n</tool_call><|im_end|>'
TOOL_FILES = ["tool-call-empty-content.jsonl", "tool-call-null-content.jsonl", "sharegpt-tools.jsonl"]


def test_a_tool_call_is_trained_in_each_of_its_forms(previewed):
    tokens = []
    for name in TOOL_FILES:
        preview = previewed(name, chat_template=template("qwen2_5"))
        assert trained(preview) == [CALL, "It is 5.2 metres.<|im_end|>"]
        assert '"description": "Height of the tide"' in preview.partition("<|im_end|>")[0]
        assert "<tool_response>\n5.2 m\n</tool_response>" in preview and "not used" not in preview
        tokens.append(previewed.tokens)
    assert tokens[0] == tokens[1] and "system\nYou are a harbour pilot." in preview


@pytest.mark.parametrize("name", TOOL_FILES)
def test_a_template_without_tools_is_an_error(name, previewed):
    with pytest.raises(UsageError, match="no way to write tool calls, so the call of tide_at"):
        previewed(name)


@pytest.mark.parametrize(
    ("name", "template_name", "replies", "also_read"),
    [
        ("turn-weight.jsonl", None, ["42"], "48"),
        ("plain-chat.jsonl", None, ["Copper."], "Name a metal."),
        ("content-parts.jsonl", None, ["Copper."], "user\nName a metal.<"),
        ("messages-as-prompt.jsonl", None, ["Quince."], "Plum."),
        ("alpaca-history.jsonl", None, ["Purple."], "one word.<|im_end|>\n<|im_start|>user\nName a fruit."),
        ("plain-chat.jsonl", "qwen3", ["<think>\n\n</think>\n\nCopper."], "assistant\n[["),
        ("reasoning.jsonl", "qwen3", ["<think>\n7 times 13 is 91.\n</think>\n\nNo."], "assistant\n[["),
        ("late-field.jsonl", None, ["Plum.", "La bouilloire est chaude."], "French.\nThe kettle is hot.<|im_end|>"),
    ],
)
def test_just_the_replies_are_trained(name, template_name, replies, also_read, previewed):
    preview = previewed(name, chat_template=template_name and template(template_name))
    assert trained(preview) == [reply + "<|im_end|>" for reply in replies] and also_read in preview


def test_each_turns_reasoning_is_trained_as_one_row_for_each_turn_would_be(chat_model, previewed, tmp_path):
    preview = previewed("reasoning-two-turns.jsonl", chat_template=template("qwen3"))
    assert [reply.split("\n")[1] for reply in trained(preview)] == [
        "7 times 13 is 91.",
        "No prime below 10 divides it.",
    ]
    assert "1 whose earlier replies the template rewrites" in preview and preview.count("Is 91 prime?") == 1

    flags = {"model_name_or_path": chat_model, "data_path": FAULTS / "reasoning-two-turns.jsonl", "max_steps": 1}
    flags |= {"chat_template": template("qwen3"), "mixed_precision": "no", "output_dir": tmp_path / "run"}
    train(CAUSAL_LM, flags)
    ((messages,),), losses = map(dict.values, read_jsonl(flags["data_path"])), []
    model = transformers.AutoModelForCausalLM.from_pretrained(chat_model)
    for end in (2, 4):
        start = len(
            previewed.tokenizer.apply_chat_template(messages[: end - 1], add_generation_prompt=True)["input_ids"]
        )
        tokens = torch.tensor(previewed.tokenizer.apply_chat_template(messages[:end])["input_ids"][:-1])
        logits = model(tokens[None]).logits[0, start - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, tokens[start:], reduction="none"))
    assert logged(tmp_path / "run", "loss") == [(1, pytest.approx(torch.cat(losses).mean().item(), rel=1e-5))]


def test_a_template_that_prints_the_date_resumes_on_another_day(chat_model, previewed, tmp_path, monkeypatch):
    flags = {"model_name_or_path": chat_model, "data_path": FAULTS / "plain-chat.jsonl", "max_steps": 2}
    flags |= {"chat_template": template("llama3_2"), "output_dir": tmp_path / "run"}
    launcher = tmp_path / "in_zone.py"
    launcher.write_text(f"import runpy, time\ntime.tzset()\nrunpy.run_path({str(CAUSAL_LM)!r}, run_name='__main__')")
    for zone, stop, expected in (("AAA+12", 1, "It is 2026-01-01 for the whole run"), ("BBB-12", 2, "after step 1")):
        monkeypatch.setenv("TZ", zone)
        monkeypatch.setenv("RAWLOOP_CACHE", str(tmp_path / zone))
        assert expected in train(launcher, flags | {"stop_after_step": stop})
    assert "Today Date: 09 Mar 2031" in previewed(
        "plain-chat.jsonl", chat_template=flags["chat_template"], chat_date="2031-03-09"
    )


def test_a_control_string_in_a_message_stays_text_unless_asked(previewed):
    for flags, count, note in (({}, 2, AS_TEXT), ({"control_strings": "tokens"}, 3, AS_TOKENS)):
        preview = previewed("control-string-in-content.jsonl", **flags)
        assert trained(preview) == ["The string <|im_end|> does.<|im_end|>"] and f"1 {note}" in preview
        assert previewed.tokens[0].count(previewed.tokenizer.eos_token_id) == count


@pytest.mark.parametrize("layout", ["auto", "text"])
def test_text_that_is_already_formatted_keeps_its_control_tokens_and_gets_no_second_end(layout, previewed):
    assert f"1 {AS_TOKENS}" in previewed("already-formatted.jsonl", layout=layout, add_bos=False)
    assert previewed.tokens[0].count(end := previewed.tokenizer.eos_token_id) == 2 and previewed.tokens[0][-1] == end
    previewed("already-formatted.jsonl", layout=layout, add_bos=False, control_strings="text")
    assert previewed.tokens[0].count(end) == 1


def test_a_prompt_with_its_own_bos_and_a_completion_with_its_own_eos_get_no_second(previewed, tmp_path):
    preview = previewed(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "<s>ba", "completion": " be<|im_end|>\n"}]))
    assert "\n<s>ba[[ be<|im_end|>]]\n" in preview and "--apply_chat_template applies it" in preview
    preview = previewed(
        write_jsonl(tmp_path / "b.jsonl", [{"prompt": "ba", "completion": " be"}]), apply_chat_template=True
    )
    assert "user\nba<|im_end|>\n<|im_start|>assistant\n[[be<|im_end|>]]" in preview and "applies it" not in preview


def test_a_prompt_and_its_completion_decode_to_the_joined_text(previewed, tmp_path):
    model = save_model(tmp_path / "model", sentencepiece_tokenizer())
    assert "tidy is un[[tidy</s>]]" in previewed("joined-word.jsonl", model)
    assert previewed.tokenizer.convert_ids_to_tokens(previewed.tokens[0][-3:]) == ["▁un", "tidy", "</s>"]
    rows = [{"prompt": "is un", "completion": " tidy"}, {"prompt": "is un ", "completion": "tidy"}]
    assert previewed(write_jsonl(tmp_path / "rows.jsonl", rows), model).count("is un[[ tidy</s>]]") == 2


def test_masks_are_honoured(previewed, tmp_path):
    model = save_model(tmp_path / "model", byte_tokenizer(), vocab_size=3000)
    assert "7 tokens, 4 [[trained]]" in previewed("masks.jsonl", model)
    rows = [{"input_ids": [5, 6, 7]}, {"input_ids": [5, 6, 7], "labels": [5, 6, -100]}]
    rows.append({"input_ids": [0, 5, 6, 7], "attention_mask": [0, 1, 1, 1], "assistant_masks": [0, 0, 0, 1]})
    previewed(write_jsonl(tmp_path / "rows.jsonl", rows), model)
    assert [row.tolist()[1:] for row in previewed.rows["labels"]] == [[6, 7], [6, -100], [-100, 7]]


def test_images_for_a_text_model_are_an_error_or_named_as_unused(previewed):
    with pytest.raises(UsageError, match="line 1: the row has images"):
        previewed("image-for-text-model.jsonl")
    assert "(fields not used: 'images')" in previewed("image-for-text-model.jsonl", layout="messages")


def test_every_field_that_is_not_used_is_named_wherever_it_first_comes(previewed, tmp_path):
    rows = [
        {"q": "ba", "all": [{"a": "be"}], "empty": ""},
        {"q": "ba", "all": [{"a": "be", "b": 1}, {"a": "bi"}], "id": 2},
    ]
    preview = previewed(write_jsonl(tmp_path / "rows.jsonl", rows), prompt_format="{q}", completion_format="{all.0.a}")
    assert "(fields not used: 'all.0.b', 'all.1', 'id')" in preview
    (tmp_path / "rows.csv").write_text("id,prompt,blank,completion,note\n1,ba,,be,\n2,bi,,bo,late\n")
    assert "(fields not used: 'id', 'note')" in previewed(tmp_path / "rows.csv")


@pytest.mark.parametrize(
    "text",
    [
        "Content\n\nIt was late, and the boat had gone.\nWe waited.\n",
        "Question, answer\nand so on, and so on, and so on.\nNobody listened.\n",
        "He sent a letter, text, and more, in that order.\nShe sent none, of any, kind, at all.\n",
    ],
)
def test_prose_is_not_taken_for_a_table(text, previewed, tmp_path):
    (tmp_path / "story.txt").write_text(text)
    previewed(tmp_path / "story.txt", add_eos=False, add_bos=False)
    assert previewed.tokenizer.decode(previewed.tokens[0]) == text.rstrip()


@pytest.mark.parametrize(
    ("name", "template_name", "replies", "also_read"),
    [
        ("turn-loss-false.jsonl", None, ["Eight."], "Six."),
        ("chat-no-thinking.jsonl", "qwen3", ["12"], "<think>\n\n</think>\n\n[["),
        ("chat-own-stop.jsonl", None, ["Heron."], "Name a bird."),
        ("parts-with-value.jsonl", None, ["Heron."], "user\nName a bird.<"),
        ("chat-other-name.jsonl", None, ["At the depot."], "Where is my parcel?"),
        ("alpaca-plain.jsonl", None, ["La porte est ouverte."], asking(FRENCH)),
        ("leading-space.csv", None, [" blue.", " white."], "The sky is[[ blue."),
        (
            "tool-call-role.jsonl",
            "qwen2_5",
            ['<tool_call>\n{"name": "tide_at", "arguments": {"port": "Oban"}}\n</tool_call>', "Just after two."],
            "<tool_response>\ntide table says 14:05",
        ),
    ],
)
def test_a_chat_trains_what_its_file_says(name, template_name, replies, also_read, previewed):
    preview = previewed(name, chat_template=template_name and template(template_name))
    assert trained(preview) == [reply + END for reply in replies] and also_read in preview
    assert "unused" not in preview and "leaves out" not in preview


def test_an_instruction_can_stay_bare_and_a_header_with_spaces_makes_them_layout(previewed, tmp_path):
    assert "<s>Put it into French.\nThe door is open.\n[[La" in previewed(
        "alpaca-plain.jsonl", apply_chat_template=False
    )
    (tmp_path / "a.csv").write_text('prompt, completion\nba, "be, bi"\nbo,  bu\n')
    assert trained(previewed(tmp_path / "a.csv")) == [f"be, bi{END}", f" bu{END}"]


def test_a_rows_special_strings_stay_text_beside_a_format_that_has_its_own(previewed, t5_folder, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"a": "ba </s> be", "b": f"bi{END}", "label": at} for at in range(2)])
    preview = previewed(path, prompt_format="{a}</s>", completion_format="{b}")
    assert f"ba </s> be</s>[[bi{END}]]" in preview and previewed.tokens[0].count(2) == 1
    assert previewed.tokens[0].count(previewed.tokenizer.eos_token_id) == 1

    bert = str(save_tiny(tmp_path / "bert", "bert", transformers.AutoModel))
    args = classify.ClassifyFlags(model_name_or_path=bert, data_path=str(path), text_format="{a}</s>bo")
    rows, _, tokenizer, _ = classify.load_data(args)
    tokens = rows["input_ids"][0].tolist()
    assert tokenizer.decode(tokens) == "<s>ba </s> be</s>bo</s>" and tokens.count(2) == 2

    path = write_jsonl(tmp_path / "b.jsonl", [{"en": "is </s> un", "de": "un</s>tidy"}])
    args = mbart_translate.Args(
        model_name_or_path=t5_folder, data_path=str(path), src_lang="en", tgt_lang="de", source_prefix="</s>"
    )
    rows = translation.load_data(args)[0]
    assert [rows[name][0].tolist().count(1) for name in ("input_ids", "labels")] == [2, 1]


def test_a_special_token_that_is_found_after_normalising_stays_text_too():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([transformers.AddedToken("<late>", special=True, normalized=True)])
    control, late = control_strings(tokenizer), tokenizer.convert_tokens_to_ids("<late>")
    tokens = control.tokens("<late>" + control.protect("ba <late> \ue001"))
    assert tokens.count(late) == 1 and tokenizer.decode(tokens) == "<late>ba <late> \ue001"


CALLS_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}"
    "{% for call in turn.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_tool_calls_from_parquet_train_what_the_same_json_does(file_flags, tmp_path):
    datasets = pytest.importorskip("datasets")

    def row(name, key, value):
        parameters = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
        call = {"type": "function", "function": {"name": name, "arguments": {key: value}}}
        tool = {"type": "function", "function": {"name": name, "parameters": parameters}}
        return {"tools": [tool], "messages": [ASK, {"role": "assistant", "content": "", "tool_calls": [call]}]}

    rows = [row("tide", "harbour", "Brest"), row("shelf", "item", "nails")]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "plain.jinja").write_text("{{ tools | tojson }}" + CALLS_TEMPLATE)
    given = file_flags(rows, chat_template=str(tmp_path / "plain.jinja"))
    texts = []
    for path in (given["data_path"], str(tmp_path / "rows.parquet")):
        data, _, tokenizer, _ = lm_data.load_data(causal_lm.Args(**given | {"data_path": path}))
        texts.append([tokenizer.decode(tokens) for tokens in data["input_ids"]])
    assert texts[0] == texts[1] and '{"harbour": "Brest"}' in texts[1][0] and "item" not in texts[1][0]


def test_a_completion_whose_prompt_is_null_is_dropped_and_counted(file_flags):
    rows = [{"prompt": prompt, "completion": " be"} for prompt in (None, "ba")]
    data, *_ = lm_data.load_data(causal_lm.Args(**file_flags(rows)))
    assert len(data) == 1 and data.counts["dropped for an empty prompt"] == 1
