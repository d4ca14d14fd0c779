"""Pairs, prompts, chats and pictures as people write them: each is read as it is meant, or refused by name."""

import base64
import json
import re
import shutil

import numpy as np
import pytest
import test_faults
import torch
import transformers
from launch import CAUSAL_LM, train, weights
from test_faults import FAULTS, template, trained
from tiny import byte_tokenizer, save_tiny, save_tiny_vision, write_jsonl

import rawloop as rl
from rawloop import UsageError, vision
from rawloop.data.cache import WHERE
from rawloop.data.records import Source
from rawloop.recipes import causal_lm, dpo, grpo, lomo_finetune, mbart_translate, vision_language
from rawloop.run.identity import identify
from rawloop.text import choices, classify, hidden_states, lm_data, output_head, preferences, prompts, translation
from rawloop.text.chat.control import control_strings
from rawloop.text.chat.template import PLAIN_IMAGE_TEMPLATE

chat_model, read, t5 = test_faults.chat_model, test_faults.read, test_faults.t5  # fixtures
END = "<|im_end|>"
CALLS_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}"
    "{% for call in turn.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ASK, YES, NO = (
    {"role": role, "content": text} for role, text in (("user", "ba"), ("assistant", "be"), ("assistant", "bi"))
)


def turn(role, text):
    return f"<|im_start|>{role}\n{text}{END}\n"


def asking(*turns):
    return "".join(turn(*one) for one in turns) + "<|im_start|>assistant\n"


@pytest.fixture
def flags(chat_model, tmp_path):
    """Flags for a file of `faults/`, or for these rows."""

    def call(data, template_name=None, **changes):
        path = write_jsonl(tmp_path / "rows.jsonl", data) if isinstance(data, list) else FAULTS / data
        changes |= {"chat_template": template(template_name)} if template_name else {}
        return {"model_name_or_path": chat_model, "data_path": str(path), "eval_fraction": 0} | changes

    return call


@pytest.fixture
def pairs(flags):
    """Return each pair's prompt, and the runs of tokens that are scored in each answer."""

    def call(*data, **changes):
        call.rows, call.valid, tokenizer, _ = preferences.load_data(dpo.Args(**flags(*data, **changes)))
        found = []
        for row in range(len(call.rows)):
            batch = preferences.pack_pairs(call.rows, [row])
            found.append([tokenizer.decode(call.rows["input_ids"][row][: call.rows["parts"][row][0]].tolist())])
            found[-1] += [tokenizer.decode(batch.targets[batch.target_rows == side]) for side in (0, 1)]
        return found

    return call


@pytest.fixture
def asked(flags):
    def call(*data, **changes):
        call.rows, _, tokenizer, _ = prompts.load_data(grpo.Args(**flags(*data, **changes)), max_new_tokens=20)
        return [tokenizer.decode(tokens.tolist()) for tokens in call.rows["input_ids"]]

    return call


TREE, FRENCH = ("user", "Name a tree."), ("user", "Put it into French.\nThe door is open.")
PAIRS = {
    "pair-later-turns": [
        [asking(("user", "Book me a table.")), f"For how many?{END}Booked for six.", f"No.{END}Because."]
    ],
    "pair-empty-system": [
        [asking(("system", "Be brief."), TREE), "Oak.", "Granite."],
        [asking(("user", "Name a fish.")), "Cod.", "Wren."],
    ],
    "pair-own-stop": [["<s>" + asking(("user", "Name a bird.")), "Heron.", "Trout."]],
    "pair-alpaca": [
        [
            asking(("user", "Which language do you know best?"), ("assistant", "French."), FRENCH),
            "La porte est ouverte.",
            "The door is shut.",
        ]
    ],
    "pair-sharegpt": [[asking(TREE, ("assistant", "Oak."), ("user", "And another?")), "Birch.", "Oak again."]],
    "pair-prompt-beside-chats": [[asking(("system", "Answer in French."), TREE), "Le chêne.", "The oak."]],
}


@pytest.mark.parametrize("name", PAIRS)
def test_only_the_assistants_words_of_a_pair_are_scored(name, pairs):
    assert pairs(f"{name}.jsonl") == [[prompt, good + END, bad + END] for prompt, good, bad in PAIRS[name]]
    assert "not used" not in pairs.rows.summary()


def test_a_pairs_call_is_scored_and_its_result_is_only_read(pairs, capsys, chat_model):
    ((_, chosen, _),) = pairs("pair-tool-result.jsonl", "qwen2_5")
    assert (
        chosen
        == f'<tool_call>\n{{"name": "tide_at", "arguments": {{"port": "Oban"}}}}\n</tool_call>{END}Just after two.{END}'
    )
    preferences.preview(pairs.rows, transformers.AutoTokenizer.from_pretrained(chat_model))
    assert re.search(r"\]\]\n[^\[]*tide table says 14:05[^\[]*\[\[Just", capsys.readouterr().out)


def test_a_pairs_reasoning_is_scored_in_each_turn_or_counted_as_left_out(pairs):
    assert pairs("pair-reasoning.jsonl")[0][1:] == [f"No.{END}", f"Yes.{END}"]
    assert "1 whose reasoning the chat template leaves out" in pairs.rows.summary()
    ((_, chosen, _),) = pairs("pair-reasoning-two-turns.jsonl", "qwen3")
    assert "Seven times thirteen" in chosen and "Nothing up to nine" in chosen and "And 97" not in chosen
    assert len(pairs.rows["branches"][0]) == 2


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "ba", "chosen": [ASK, YES], "rejected": [ASK, NO], "messages": [ASK, YES]},
        {"conversations": [{"from": "Human:", "value": "ba"}], "chosen": YES, "rejected": NO},
        {"context": [ASK], "chosen": YES, "rejected": NO},
        {"input": "ba", "chosen": "be", "rejected": "bi"},
        {"instruction": "ba", "chosen": f"be{END}\n", "rejected": "bi"},
        {"question": json.dumps([ASK]), "chosen": json.dumps([YES]), "rejected": "bi"},
    ],
    ids=lambda row: next(iter(row)),
)
def test_other_forms_of_a_pair(row, pairs):
    assert pairs([row]) == [[asking(("user", "ba")), f"be{END}", f"bi{END}"]]


def test_whole_texts_do_not_get_their_prompt_twice_and_an_instruction_can_stay_bare(pairs):
    expected = [["<s>ba da", f" be{END}", f" go{END}"]]
    assert pairs([{"prompt": "ba da", "chosen": "ba da be", "rejected": "ba da go"}]) == expected
    assert pairs([{"question": "ba da", "chosen": " be", "rejected": " go"}], apply_chat_template=False) == expected


def test_training_and_evaluation_files_are_read_alike(pairs, flags, tmp_path):
    row = {"prompt": "ba", "chosen": "be", "rejected": "bi", "completion": "be"}
    other = {"eval_data_path": str(write_jsonl(tmp_path / "eval.jsonl", [row | {"system": "bo"}]))}
    assert pairs([row], **other)[0][0] == asking(("user", "ba"))
    rows, _, tokenizer, _ = lm_data.load_data(causal_lm.Args(**flags([row], **other)))
    assert tokenizer.decode(rows["input_ids"][0].tolist()).startswith(asking(("user", "ba")))


PLAIN = {"prompt": "ba", "chosen": " be", "rejected": " bi"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("pair-tool-call.jsonl", "no way to write tool calls"),
        ("pair-image.jsonl", "line 1: the row has images"),
        ([PLAIN, PLAIN | {"video": "a.mp4"}], "line 2: the row has video"),
        ([PLAIN | {"input": "bo"}], "the row has input, which is not in its prompt"),
        ([PLAIN | {"tools": [{"name": "tide_at"}]}], "leaves out a row's tools"),
        ([PLAIN | {"chat_template_kwargs": {"chat_template": "x"}}], "may not set chat_template"),
        ([PLAIN | {"chosen": json.dumps([YES]), "rejected": json.dumps([NO])}], "messages as text"),
        ([{"prompt": "bo", "chosen": [ASK, YES], "rejected": [ASK, NO]}], "the prompt differs from the start"),
        ([PLAIN | {"messages": [ASK | {"content": "bo"}]}], "the prompt differs from the row's messages"),
    ],
)
def test_what_a_pair_would_lose_is_refused_by_name(data, message, pairs):
    with pytest.raises(UsageError, match=message):
        pairs(data)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (
            "prompt-empty-system.jsonl",
            [[("system", "Be brief."), ("user", "What is 2 + 6?")], [("user", "What is 9 - 4?")]],
        ),
        ("prompt-alpaca.jsonl", [[("user", "Add the numbers.\n12 and 30")]]),
        (
            "body-and-question.json",
            [[("user", "A shelf holds 14 jars. Five are taken down.\nHow many jars are left?")]],
        ),
        ([{"messages": [ASK, YES], "answer": 1}], [[("user", "ba")]]),
        (
            [{"problem": "ba", "messages": [{"role": "system", "content": "bo"}, ASK, YES]}],
            [[("system", "bo"), ("user", "ba")]],
        ),
    ],
)
def test_a_prompt_has_all_its_parts(data, expected, asked):
    assert asked(data) == [asking(*turns) for turns in expected]


def test_a_prompt_follows_its_templates_options_and_refuses_what_it_would_lose(asked, tmp_path):
    (tmp_path / "a.csv").write_text("question,enable_thinking\nba,False\n")
    for data in ("prompt-no-thinking.jsonl", tmp_path / "a.csv"):
        assert asked(data, "qwen3")[0].endswith("assistant\n<think>\n\n</think>\n\n")
    with pytest.raises(UsageError, match="line 1: the row has image,"):
        asked("prompt-image.jsonl")
    rows = [{"question": "ba", "choices": ["be", "bi"], "answer": "A"}]
    with pytest.raises(UsageError, match=r"the row has choices.*--prompt_column question"):
        asked(rows)
    assert asked(rows, prompt_column="question") == [asking(("user", "ba"))]


def test_a_prompts_other_parts_are_found_below_a_heading_of_several_cells(asked, tmp_path):
    (tmp_path / "a.csv").write_text("Task,,Result\ninstruction,input,answer\nba,be,1\n")
    assert asked(tmp_path / "a.csv") == [asking(("user", "ba\nbe"))] and prompts.fields(asked.rows, 0)["answer"] == "1"


def test_a_prompt_knows_its_file_and_line_wherever_the_file_moves(asked, tmp_path):
    digests = set()
    for name, blank in (("a", ""), ("b", ""), ("c", "\n")):
        (path := tmp_path / f"{name}.jsonl").write_text(blank + '{"prompt": ""}\n{"prompt": "ba"}\n')
        asked(path)
        assert asked.rows[WHERE][0] == f"{path}, line {2 + len(blank)}"
        digests.add(asked.rows.digest)
    assert len(digests) == 1


def test_a_long_prompt_keeps_its_frame_and_its_question(pairs, asked):
    start = turn("system", "Answer with a number only.") + "<|im_start|>user\nCrate 1 holds"
    for prompt, rows in (
        (pairs("long-prompt.jsonl", max_length=200)[0][0], pairs.rows),
        (asked("long-prompt.jsonl", max_length=200)[0], asked.rows),
    ):
        assert prompt.startswith(start) and prompt.endswith(
            f"How many pears are in the last crate?{END}\n<|im_start|>assistant\n"
        )
        assert "Crate 6" not in prompt and "1 cut to" in rows.summary() and len(rows["input_ids"][0]) < 210
    for load in (pairs, asked):
        with pytest.raises(UsageError, match="all 1 were dropped because"):
            load("long-prompt.jsonl", max_length=60)


def test_a_long_prompt_first_loses_whole_old_turns(asked, read, tmp_path):
    old = [{"role": role, "content": f"{role} {number}"} for number in range(9) for role in ("user", "assistant")]
    prompt = [{"role": "system", "content": "bo"}, *old, ASK]
    kept = asking(("system", "bo"), ("user", "user 8"), ("assistant", "assistant 8"), ("user", "ba"))
    assert asked([{"prompt": prompt}], max_length=110) == [kept]
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": prompt, "completion": "be"}])
    assert f"{kept}[[be{END}]]" in read(path, max_length=90, truncate="prompt")


def test_a_long_formatted_prompt_keeps_its_frame_too(asked):
    (prompt,) = asked([{"prompt": asking(("system", "bo"), ("user", "ba" + " da" * 200 + " ko"))}], max_length=100)
    assert re.fullmatch("<s>" + re.escape(asking(("system", "bo"), ("user", "ba@ ko"))).replace("@", "( da)+"), prompt)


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
def test_a_chat_trains_what_its_file_says(name, template_name, replies, also_read, read):
    preview = read(name, chat_template=template_name and template(template_name))
    assert trained(preview) == [reply + END for reply in replies] and also_read in preview
    assert "unused" not in preview and "leaves out" not in preview


def test_an_instruction_can_stay_bare_and_a_header_with_spaces_makes_them_layout(read, tmp_path):
    assert "<s>Put it into French.\nThe door is open.\n[[La" in read("alpaca-plain.jsonl", apply_chat_template=False)
    (tmp_path / "a.csv").write_text('prompt, completion\nba, "be, bi"\nbo,  bu\n')
    assert trained(read(tmp_path / "a.csv")) == [f"be, bi{END}", f" bu{END}"]


def test_a_rows_special_strings_stay_text_beside_a_format_that_has_its_own(read, t5, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"a": "ba </s> be", "b": f"bi{END}", "label": at} for at in range(2)])
    preview = read(path, prompt_format="{a}</s>", completion_format="{b}")
    assert f"ba </s> be</s>[[bi{END}]]" in preview and read.tokens[0].count(2) == 1
    assert read.tokens[0].count(read.tokenizer.eos_token_id) == 1

    bert = str(save_tiny(tmp_path / "bert", "bert", transformers.AutoModel))
    args = classify.ClassifyFlags(model_name_or_path=bert, data_path=str(path), text_format="{a}</s>bo")
    rows, _, tokenizer, _ = classify.load_data(args)
    tokens = rows["input_ids"][0].tolist()
    assert tokenizer.decode(tokens) == "<s>ba </s> be</s>bo</s>" and tokens.count(2) == 2

    path = write_jsonl(tmp_path / "b.jsonl", [{"en": "is </s> un", "de": "un</s>tidy"}])
    args = mbart_translate.Args(
        model_name_or_path=t5, data_path=str(path), src_lang="en", tgt_lang="de", source_prefix="</s>"
    )
    rows = translation.load_data(args)[0]
    assert [rows[name][0].tolist().count(1) for name in ("input_ids", "labels")] == [2, 1]


def test_a_special_token_that_is_found_after_normalising_stays_text_too():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([transformers.AddedToken("<late>", special=True, normalized=True)])
    control, late = control_strings(tokenizer), tokenizer.convert_tokens_to_ids("<late>")
    tokens = control.tokens("<late>" + control.protect("ba <late> \ue001"))
    assert tokens.count(late) == 1 and tokenizer.decode(tokens) == "<late>ba <late> \ue001"


@pytest.mark.parametrize(
    ("labels", "answers"), [([2, 5, 14], [0, 1, 3]), (["2"], [0]), ([2, 0, 3], [2, 0, 3]), ([2, 0, 14], None)]
)
def test_the_whole_file_says_whether_a_label_is_a_choice_or_its_position(labels, answers):
    rows = Source("rows", records=[{"prompt": "ba", "choices": ["2", "5", "9", "14"], "label": one} for one in labels])
    if answers:
        assert choices.read_choices_or_examples(rows, lomo_finetune.Args())[1]["answer"].scalars().tolist() == answers
    else:
        with pytest.raises(UsageError, match="record 1: the label 2 may be a choice or"):
            choices.read_choices_or_examples(rows, lomo_finetune.Args())


class Item:
    def __init__(self, text):
        self.text = text


def test_the_content_of_rows_in_a_python_list_identifies_a_run(flags):
    args = causal_lm.Args(**flags("plain-chat.jsonl"))

    def loaded(text):
        rows = [{"prompt": "ba", "completion": text, "id": np.int64(1)}]
        return lm_data.load_data(args, sources=[Source("rows", records=rows), None])[0]

    for make in (loaded, lambda text: [Item(text)]):
        first, again, other = (identify(args, "none.py", data_path=make(text)) for text in ("be", "be", "bi"))
        assert first == again != other


@pytest.mark.parametrize("changes", [{}, {"metric_for_best_model": "loss"}], ids=str)
def test_a_file_too_small_for_a_presets_share_and_batch_is_trained_on_whole(changes, chat_model, tmp_path):
    pytest.importorskip("peft")
    flags = {"model_name_or_path": chat_model, "data_path": FAULTS / "eight-chats.jsonl", "output_dir": tmp_path}
    flags |= {"config": "chat-lora"} | changes
    output = train(CAUSAL_LM, flags | {"stop_after_step": 1})
    assert "too few to hold any out" in output and "2 steps of 8 rows" in output
    assert "after step 1" in train(CAUSAL_LM, flags)
    assert all(weight.any() for weight in weights(tmp_path / "adapter").values())


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    pytest.importorskip("PIL")
    save_tiny_vision(folder := tmp_path_factory.mktemp("llava"), "llava")
    return folder


@pytest.fixture
def seen(llava, flags):
    """Return the first row's text, with one mark for each picture, and the colour of each."""

    def call(data, model=llava, **changes):
        given = flags(data, model_name_or_path=str(model), image_folder=str(FAULTS), **changes)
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


def test_tool_calls_from_parquet_train_what_the_same_json_does(flags, tmp_path):
    datasets = pytest.importorskip("datasets")

    def row(name, key, value):
        parameters = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
        call = {"type": "function", "function": {"name": name, "arguments": {key: value}}}
        tool = {"type": "function", "function": {"name": name, "parameters": parameters}}
        return {"tools": [tool], "messages": [ASK, {"role": "assistant", "content": "", "tool_calls": [call]}]}

    rows = [row("tide", "harbour", "Brest"), row("shelf", "item", "nails")]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "plain.jinja").write_text("{{ tools | tojson }}" + CALLS_TEMPLATE)
    given = flags(rows, chat_template=str(tmp_path / "plain.jinja"))
    texts = []
    for path in (given["data_path"], str(tmp_path / "rows.parquet")):
        data, _, tokenizer, _ = lm_data.load_data(causal_lm.Args(**given | {"data_path": path}))
        texts.append([tokenizer.decode(tokens) for tokens in data["input_ids"]])
    assert texts[0] == texts[1] and '{"harbour": "Brest"}' in texts[1][0] and "item" not in texts[1][0]


ANSWERS = {"chosen": " blue today.", "rejected": " green today."}


@pytest.mark.parametrize("lacking", [{}, {"prompt": None}, {"prompt": ""}, {"prompt": " "}], ids=str)
@pytest.mark.parametrize("beside", [{}, {"system": "Be brief."}, {"history": [["ba", "be"]]}], ids=str)
def test_a_pair_without_the_prompt_that_the_others_have_is_dropped_and_counted(lacking, beside, flags):
    rows = [ANSWERS | beside | lacking, ANSWERS | {"prompt": "Grass is"}, ANSWERS | {"prompt": "Snow is"}]
    pairs, *_ = preferences.load_data(dpo.Args(**flags(rows)))
    assert len(pairs) == 2 and pairs.counts["dropped for an empty prompt"] == 1


def test_pairs_that_bring_their_own_prompt_are_kept(flags):
    whole = [{"chosen": [ASK, YES], "rejected": [ASK, NO]}, {"prompt": [ASK], "chosen": [YES], "rejected": [NO]}]
    for rows in (whole, [{"prompt": "", "chosen": "ba be", "rejected": "ba bi"}] * 2):
        assert len(preferences.load_data(dpo.Args(**flags(rows)))[0]) == 2


def test_a_completion_whose_prompt_is_null_is_dropped_and_counted(flags):
    rows = [{"prompt": prompt, "completion": " be"} for prompt in (None, "ba")]
    data, *_ = lm_data.load_data(causal_lm.Args(**flags(rows)))
    assert len(data) == 1 and data.counts["dropped for an empty prompt"] == 1
