import json

import pytest
import transformers
from launch import CAUSAL_LM, read_jsonl, refused, train
from tiny import WORDS, byte_tokenizer, random_pairs, write_jsonl

from rawloop import UsageError
from rawloop.data.templates import fill
from rawloop.recipes.causal_lm import Args
from rawloop.samples import reviews
from rawloop.text import lm_data, lm_layouts, sample_replies


def marked(tokens, trained, tokenizer):
    """Decode, with what is trained in square brackets."""
    pieces = [
        f"[{tokenizer.decode([t])}]" if on else tokenizer.decode([t]) for t, on in zip(tokens, trained, strict=True)
    ]
    return "".join(pieces).replace("][", "")


@pytest.fixture
def read(gpt2_folder, tmp_path):
    def load(content, name="rows.jsonl", **flags):
        path = tmp_path / name
        path.write_text(content) if isinstance(content, str) else write_jsonl(path, content)
        args = Args(model_name_or_path=str(gpt2_folder), data_path=str(path), eval_fraction=0, **flags)
        rows, _, tokenizer, _ = lm_data.load_data(args)
        masks = [[at > 0 and label != -100 for at, label in enumerate(labels)] for labels in rows["labels"]]
        assert rows["targets"].scalars().tolist() == [sum(mask) for mask in masks]
        load.counts = {what: count for what, count in rows.counts.items() if count}
        return [marked(*row, tokenizer) for row in zip(rows["input_ids"], masks, strict=True)]

    return load


CHAT = [{"role": "user", "content": "ba"}, {"role": "assistant", "content": "be"}]
TURNS = {"turn_markers": ("<usr>", "<sys>"), "reply_marker": "<bot>", "add_bos": False}


@pytest.mark.parametrize(
    ("record", "flags", "expected"),
    [
        ({"prompt": "ba:", "completion": " be", "text": "x"}, {}, "<s>ba:[ be</s>]"),
        ({"question": "ba", "answer": "be"}, {}, "<s>ba\n[be</s>]"),
        ({"question": "ba", "answer": "be", "text": "bi"}, {}, "bi[</s><s>]"),
        ({"instruction": "ba", "input": "", "output": "be"}, {}, "<s>ba\n[be</s>]"),
        ({"instruction": "ba", "input": "bi", "output": "be"}, {}, "<s>ba\nbi\n[be</s>]"),
        (
            {"q": "{a}", "all": [{"a": 7}]},
            {"prompt_format": r"{{{q}\n", "completion_format": "{all.0.a}"},
            "<s>{{a}\n[7</s>]",
        ),
        ({"text": " ba "}, {"layout": "text", "add_eos": False}, "<s>[ba]"),
        (
            {"text": "ba", "label": 1},
            {"text_format": "{label}: {text}", "label_names": ("no", "yes")},
            "<s>[yes: ba</s>]",
        ),
        ({"messages": CHAT}, {}, "User:\nba\nAssistant:\n[be</s>]\n"),
        (
            {"conversations": [{"from": "human", "value": "ba"}, {"from": "gpt", "value": "be"}]},
            {},
            "User:\nba\nAssistant:\n[be</s>]\n",
        ),
        (
            {"text": "<sys> a\n<usr>\xa0b <bot> c.\n<usr>d<bot>e!"},
            TURNS,
            "<sys> a<usr> b[<bot> c.</s>]<usr>d[<bot>e!</s>]",
        ),
        ({"input_ids": [1, 67, 68, 2]}, {}, "<s>[ab</s>]"),
        ({"input_ids": [1, 67, 68, 2], "labels": [-100, -100, 68, -100]}, {}, "<s>a[b]</s>"),
    ],
)
def test_each_layout_trains_just_what_it_should(record, flags, expected, read):
    assert read([record], **flags) == [expected]


def test_a_table_is_recognised_by_its_header_even_in_a_txt_file(read):
    assert read("Prompt\tCompletion\nba\tbe\n", "a.txt") == ["<s>ba[be</s>]"]
    assert read('input_ids\n"[1, 67, 68]"\n', "a.csv") == ["<s>[ab]"]


@pytest.mark.parametrize("length", [8, 9, 100])
def test_plain_text_becomes_blocks_of_the_very_tokens_of_the_whole_file(length, read, monkeypatch):
    monkeypatch.setattr(lm_layouts, "PIECE_CHARS", 10)
    text = "ba be,\n\nbi; bo \n  bu\tda\n\n\nde di\n" * 3 + "do"
    tokenizer = byte_tokenizer()
    tokens = tokenizer(text + "</s><s>", add_special_tokens=False)["input_ids"]
    blocks = [tokens[start : start + length] for start in range(0, len(tokens) - 1, length)]
    assert read(text, "a.txt", max_length=length) == [marked(b, [0, *[1] * (len(b) - 1)], tokenizer) for b in blocks]


def test_rows_of_text_are_joined_into_blocks(read):
    assert read([{"text": "ba be"}, {"text": "bi"}], max_length=4) == ["ba[ be</s><s>]", "bi[</s><s>]"]


def test_cut_filtered_and_untrainable_rows_are_counted(read):
    rows = [
        {"prompt": "ba ba", "completion": " be be be be", "score": 1},
        {"prompt": "ba ba ba ba ba ba", "completion": " be", "score": "0.5"},
        {"prompt": "ba", "completion": "be", "score": 0.2},
        {"prompt": "ba", "completion": " ", "score": 1},
    ]
    flags = {"max_length": 6, "row_filter": "score>=0.5"}
    assert read(rows, **flags) == ["<s>ba ba[ be be be]"]
    assert read.counts == {
        "left out by --row_filter": 1,
        "dropped for an empty text": 1,
        "cut to 6 tokens": 2,
        "dropped with nothing to train within 6 tokens": 1,
    }
    assert read(rows, **flags, truncate="prompt") == ["<s>ba[ be be be be]", "<s>ba ba ba[ be</s>]"]
    with pytest.raises(UsageError, match="No row is left"):
        read(rows[1:2], max_length=6)


@pytest.mark.parametrize(
    ("record", "flags", "message"),
    [
        ({"query": "a", "reply": "b"}, {}, "Cannot tell what to train on.*'query', 'reply'"),
        ({"text": "a"}, {"text_format": "{text.__class__}"}, "no column 'text.__class__' for --text_format"),
        ({"text": "a"}, {"row_filter": "__import__('os')"}, "expected a column"),
        ({"text": "a"}, {"row_filter": "text > 1"}, "line 1: --row_filter cannot compare"),
        (
            {"text": "a", "label": 2},
            {"text_format": "{label}{text}", "label_names": ("a", "b")},
            "line 1: the label '2'",
        ),
        ({"input_ids": [1, 2], "labels": [2]}, {}, "line 1: 2 input_ids but 1 labels"),
        ({"input_ids": [1, 2.5]}, {}, "2.5, which is not a token"),
        ({"input_ids": [1, 9999]}, {}, "beyond the model's vocabulary"),
        ({"messages": [{"role": "user"}]}, {}, "line 1: message 1 needs"),
        ({"messages": CHAT[:1]}, {}, "No row is left"),
        ({"messages": CHAT}, {"add_eos": False}, "--add_eos has no effect"),
    ],
)
def test_bad_rows_are_named(record, flags, message, read):
    with pytest.raises(UsageError, match=message):
        read([record], **flags)


def test_a_column_of_numbers_stays_with_its_rows(gpt2_folder, tmp_path):
    def load(text, **flags):
        (tmp_path / "rows.csv").write_text(text)
        args = Args(model_name_or_path=str(gpt2_folder), data_path=str(tmp_path / "rows.csv"), **flags)
        return lm_data.load_data(args, numbers=["weight"])[0]["weight"].scalars().tolist()

    assert load("prompt,completion,Weight\nba,be,0.25\nba,,9\nbi,bo, 2\n") == [0.25, 2]
    with pytest.raises(UsageError, match="line 3: the weight should be a number, but is '0,5'"):
        load('prompt,completion,weight\nba,be,1\nbi,bo,"0,5"\n')
    with pytest.raises(UsageError, match="--layout text"):
        load("text,weight\nba,1\n")


def test_a_value_that_looks_like_a_field_stays_text():
    assert fill(r"{a}\n{b}\n{a}", {"a": r"{b}\n", "b": ""}) == "{b}\\n\n{b}\\n"


@pytest.mark.parametrize("chat", [False, True])
def test_a_model_that_has_memorised_four_rows_stops_by_itself(chat, gpt2_folder, tmp_path):
    """Padding is EOS here; and in the chat, turns end with another token, which the export must stop at."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2_folder, pad_token="</s>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role + ':' + m.content }}<s>{% endfor %}"
    tokenizer.chat_template += "{{ 'assistant:' if add_generation_prompt else '' }}"
    tokenizer.save_pretrained(tmp_path / "start")
    transformers.AutoModelForCausalLM.from_pretrained(gpt2_folder).save_pretrained(tmp_path / "start")
    pairs = [(word, pair["en"]) for word, pair in zip(WORDS, random_pairs(4, longest=6), strict=False)]
    chats = [[{"role": "user", "content": ask}, {"role": "assistant", "content": reply}] for ask, reply in pairs]
    rows = [{"messages": c} for c in chats] if chat else [{"prompt": ask, "completion": reply} for ask, reply in pairs]
    data = write_jsonl(tmp_path / "four.jsonl", rows)
    flags = {"model_name_or_path": tmp_path / "start", "data_path": data, "eval_data_path": data, "num_samples": 4}
    train(CAUSAL_LM, flags | {"max_steps": 120, "learning_rate": 1e-2, "output_dir": tmp_path / "run"})
    samples = read_jsonl(tmp_path / "run" / "samples.jsonl")
    assert [(row["text"], row["stopped"]) for row in samples] == [(reply, True) for _, reply in pairs]
    assert [(row["reference"], row["fields"]) for row in samples] == [(pairs[at][1], rows[at]) for at in range(4)]

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model")
    inputs = tokenizer(samples[1]["prompt"], add_special_tokens=False, return_tensors="pt")
    reply = model.generate(**inputs, max_new_tokens=30)[0, inputs["input_ids"].shape[1] :]
    assert tokenizer.decode(reply) == pairs[1][1] + ("<s>" if chat else "</s>")


@pytest.mark.parametrize("count", [1, 3])  # one sample leaves a rank with none
def test_logged_draws_are_the_same_on_two_sharded_ranks(count, gpt2_folder, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "ba", "completion": " be"}])
    flags = {"model_name_or_path": gpt2_folder, "eval_data_path": data, "do_train": False, "mixed_precision": "no"}
    flags |= {"sample_prompts": "ba", "num_samples": count, "max_new_tokens": 6}
    train(CAUSAL_LM, flags | {"output_dir": tmp_path / "one"})
    train(CAUSAL_LM, flags | {"output_dir": tmp_path / "two", "fsdp": True}, ranks=2)
    one, two = (read_jsonl(tmp_path / name / "samples.jsonl") for name in ("one", "two"))
    assert one == two and len({sample["text"] for sample in one}) == count


def samples_of(folder, **flags):
    _, valid, tokenizer, _ = lm_data.load_data(Args(model_name_or_path=str(folder), **flags))
    options = {"stops": [tokenizer.eos_token_id], "prompts": (), "count": 99, "max_new_tokens": 1, "seed": 0}
    return sample_replies(lambda starts, **_: [[5]] * len(starts), valid, tokenizer, **options)


def test_a_sample_has_its_own_rows_fields_after_rows_are_dropped_held_out_and_mixed(gpt2_folder, tmp_path):
    rows = [
        {"prompt": word, "completion": f" {at}" * (at % 3 > 0), "more": {"at": at}} for at, word in enumerate(WORDS)
    ]
    table = tmp_path / "table.csv"
    table.write_text("id,prompt,completion\n" + "".join(f'{at},{word},"a, {at}"\n' for at, word in enumerate(WORDS)))
    (tmp_path / "prose.txt").write_text("ba be bi bo bu " * 20)
    paths = {"lines": write_jsonl(tmp_path / "rows.jsonl", rows), "table": table, "prose": tmp_path / "prose.txt"}
    datasets = {name: {"data_path": str(path)} for name, path in paths.items()}
    samples = samples_of(gpt2_folder, datasets=datasets, eval_fraction=0.5, max_length=24)
    assert [sample["row"] for sample in samples] == [*range(len(samples))]
    assert {(*sample["fields"],) for sample in samples} == {(*rows[0],), ("id", "prompt", "completion"), ()}
    for sample in (sample for sample in samples if sample["fields"]):
        assert sample["prompt"] == "<s>" + sample["fields"]["prompt"]
        assert sample["reference"] == sample["fields"]["completion"]
        assert "id" in sample["fields"] or sample["fields"] in rows


def test_a_prompt_of_one_token_shows_nothing_of_its_reply(gpt2_folder, tmp_path):
    path = str(write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": " ba be bi bo bu"}]))
    (sample,) = samples_of(gpt2_folder, data_path=path, eval_data_path=path, add_bos=False)
    assert (sample["prompt"], sample["reference"]) == ("a", " ba be bi bo bu")


def test_a_short_row_of_a_table_loses_its_fields_and_does_not_stop_the_run(gpt2_folder, tmp_path, capsys):
    (path := tmp_path / "rows.csv").write_text("prompt,completion,note\n" + "ba,be,x\n" * 20 + "bi,bo\n")
    samples = samples_of(gpt2_folder, data_path=str(path), eval_data_path=str(path))
    assert [sample["fields"].get("note") for sample in samples] == ["x"] * 20 + [None]
    assert "no fields from this row on" in capsys.readouterr().out


def test_an_encoder_decoder_is_sent_to_its_own_recipe(translate_flags, tmp_path):
    assert "see mbart_translate" in refused(CAUSAL_LM, translate_flags | {"text_format": "{en}"}, cwd=tmp_path)


@pytest.mark.slow
def test_with_no_arguments_it_writes_the_review_that_was_asked_for(tmp_path):
    train(CAUSAL_LM, {}, cwd=tmp_path)
    (folder,) = tmp_path.glob("runs/*")
    assert json.loads((folder / "results.json").read_text())["eval_perplexity"] < 2
    for sample in read_jsonl(folder / "samples.jsonl")[-3:]:
        row = {"prompt": sample["prompt"].removeprefix("<s>"), "completion": sample["text"]}
        assert sample["stopped"] and row in reviews.prompts_and_completions()
