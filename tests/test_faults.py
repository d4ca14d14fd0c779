"""Files that other trainers' users have brought, each of which must be trained on as it is meant."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers
from edits import edited, prelude
from launch import CAUSAL_LM, CLASSIFY, GENERATE, TAG_TOKENS, TRANSLATE, logged, read_jsonl, refused, train, weights
from safetensors.torch import load_file
from tiny import byte_tokenizer, save_tiny, tiny_config, tiny_seq2seq, write_jsonl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rawloop import UsageError
from rawloop.recipes import causal_lm, mbart_translate
from rawloop.run import load_named
from rawloop.text import classify, lm_data, tagging, translation
from rawloop.text.chat.control import AS_TEXT, AS_TOKENS
from rawloop.text.entities import entity_f1

FAULTS = Path(__file__).with_name("faults")
TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates") if find_spec("trl") else None
CHAT_TOKENS = ["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]


def template(name):
    return str((TEMPLATES or pytest.skip("needs trl")) / f"{name}.jinja")


def save_model(folder, tokenizer, family="llama", kind=transformers.AutoModelForCausalLM, **options):
    tokenizer.save_pretrained(folder)
    kind.from_config(tiny_config(family, options.pop("vocab_size", len(tokenizer)), **options)).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": CHAT_TOKENS, "eos_token": "<|im_end|>"})
    tokenizer.chat_template = "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content }}<|im_end|>{{ '\n' }}"
    tokenizer.chat_template += "{% endfor %}{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    return save_model(tmp_path_factory.mktemp("chat"), tokenizer, max_position_embeddings=2048)


@pytest.fixture
def read(chat_model, capsys):
    """Return what --preview prints of a file; its rows and tokenizer are kept as attributes."""

    def call(path, model=chat_model, **flags):
        args = causal_lm.Args(model_name_or_path=model, data_path=str(FAULTS / path), eval_fraction=0, **flags)
        call.rows, _, call.tokenizer, call.config = lm_data.load_data(args)
        lm_data.preview(call.rows, call.tokenizer)
        call.tokens = [row.tolist() for row in call.rows["input_ids"]]
        return capsys.readouterr().out

    return call


def trained(preview):
    return [piece.partition("]]")[0] for piece in preview.split("[[")[1:] if not piece.startswith("trained]]")]


CALL = '<tool_call>\n{"name": "tide_at", "arguments": {"port": "Brest"}}\n</tool_call><|im_end|>'
TOOL_FILES = ["tool-call-empty-content.jsonl", "tool-call-null-content.jsonl", "sharegpt-tools.jsonl"]


def test_a_tool_call_is_trained_in_each_of_its_forms(read):
    tokens = []
    for name in TOOL_FILES:
        preview = read(name, chat_template=template("qwen2_5"))
        assert trained(preview) == [CALL, "It is 5.2 metres.<|im_end|>"]
        assert '"description": "Height of the tide"' in preview.partition("<|im_end|>")[0]
        assert "<tool_response>\n5.2 m\n</tool_response>" in preview and "not used" not in preview
        tokens.append(read.tokens)
    assert tokens[0] == tokens[1] and "system\nYou are a harbour pilot." in preview


@pytest.mark.parametrize("name", TOOL_FILES)
def test_a_template_without_tools_is_an_error(name, read):
    with pytest.raises(UsageError, match="no way to write tool calls, so the call of tide_at"):
        read(name)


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
def test_just_the_replies_are_trained(name, template_name, replies, also_read, read):
    preview = read(name, chat_template=template_name and template(template_name))
    assert trained(preview) == [reply + "<|im_end|>" for reply in replies] and also_read in preview


def test_each_turns_reasoning_is_trained_as_one_row_for_each_turn_would_be(chat_model, read, tmp_path):
    preview = read("reasoning-two-turns.jsonl", chat_template=template("qwen3"))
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
        start = len(read.tokenizer.apply_chat_template(messages[: end - 1], add_generation_prompt=True)["input_ids"])
        tokens = torch.tensor(read.tokenizer.apply_chat_template(messages[:end])["input_ids"][:-1])
        logits = model(tokens[None]).logits[0, start - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, tokens[start:], reduction="none"))
    assert logged(tmp_path / "run", "loss") == [(1, pytest.approx(torch.cat(losses).mean().item(), rel=1e-5))]


def test_a_template_that_prints_the_date_resumes_on_another_day(chat_model, read, tmp_path, monkeypatch):
    flags = {"model_name_or_path": chat_model, "data_path": FAULTS / "plain-chat.jsonl", "max_steps": 2}
    flags |= {"chat_template": template("llama3_2"), "output_dir": tmp_path / "run"}
    launcher = tmp_path / "in_zone.py"
    launcher.write_text(f"import runpy, time\ntime.tzset()\nrunpy.run_path({str(CAUSAL_LM)!r}, run_name='__main__')")
    for zone, stop, expected in (("AAA+12", 1, "It is 2026-01-01 for the whole run"), ("BBB-12", 2, "after step 1")):
        monkeypatch.setenv("TZ", zone)
        monkeypatch.setenv("RAWLOOP_CACHE", str(tmp_path / zone))
        assert expected in train(launcher, flags | {"stop_after_step": stop})
    assert "Today Date: 09 Mar 2031" in read(
        "plain-chat.jsonl", chat_template=flags["chat_template"], chat_date="2031-03-09"
    )


def test_a_control_string_in_a_message_stays_text_unless_asked(read):
    for flags, count, note in (({}, 2, AS_TEXT), ({"control_strings": "tokens"}, 3, AS_TOKENS)):
        preview = read("control-string-in-content.jsonl", **flags)
        assert trained(preview) == ["The string <|im_end|> does.<|im_end|>"] and f"1 {note}" in preview
        assert read.tokens[0].count(read.tokenizer.eos_token_id) == count


@pytest.mark.parametrize("layout", ["auto", "text"])
def test_text_that_is_already_formatted_keeps_its_control_tokens_and_gets_no_second_end(layout, read):
    assert f"1 {AS_TOKENS}" in read("already-formatted.jsonl", layout=layout, add_bos=False)
    assert read.tokens[0].count(end := read.tokenizer.eos_token_id) == 2 and read.tokens[0][-1] == end
    read("already-formatted.jsonl", layout=layout, add_bos=False, control_strings="text")
    assert read.tokens[0].count(end) == 1


def test_a_prompt_with_its_own_bos_and_a_completion_with_its_own_eos_get_no_second(read, tmp_path):
    preview = read(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "<s>ba", "completion": " be<|im_end|>\n"}]))
    assert "\n<s>ba[[ be<|im_end|>]]\n" in preview and "--apply_chat_template applies it" in preview
    preview = read(write_jsonl(tmp_path / "b.jsonl", [{"prompt": "ba", "completion": " be"}]), apply_chat_template=True)
    assert "user\nba<|im_end|>\n<|im_start|>assistant\n[[be<|im_end|>]]" in preview and "applies it" not in preview


def sentencepiece_tokenizer():
    pieces = [*(("▁" + word, -2.0) for word in ("un", "tidy", "unt", "is")), ("tidy", -3.0), ("idy", -1.0), ("▁", -5.0)]
    letters = [(letter, -9.0) for letter in "abcdefghijklmnopqrstuvwxyzTSWDßP&.</>"]
    return transformers.T5Tokenizer(
        vocab=[("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *pieces, *letters], extra_ids=0
    )


def test_a_prompt_and_its_completion_decode_to_the_joined_text(read, tmp_path):
    model = save_model(tmp_path / "model", sentencepiece_tokenizer())
    assert "tidy is un[[tidy</s>]]" in read("joined-word.jsonl", model)
    assert read.tokenizer.convert_ids_to_tokens(read.tokens[0][-3:]) == ["▁un", "tidy", "</s>"]
    rows = [{"prompt": "is un", "completion": " tidy"}, {"prompt": "is un ", "completion": "tidy"}]
    assert read(write_jsonl(tmp_path / "rows.jsonl", rows), model).count("is un[[ tidy</s>]]") == 2


def test_masks_are_honoured(read, tmp_path):
    model = save_model(tmp_path / "model", byte_tokenizer(), vocab_size=3000)
    assert "7 tokens, 4 [[trained]]" in read("masks.jsonl", model)
    rows = [{"input_ids": [5, 6, 7]}, {"input_ids": [5, 6, 7], "labels": [5, 6, -100]}]
    rows.append({"input_ids": [0, 5, 6, 7], "attention_mask": [0, 1, 1, 1], "assistant_masks": [0, 0, 0, 1]})
    read(write_jsonl(tmp_path / "rows.jsonl", rows), model)
    assert [row.tolist()[1:] for row in read.rows["labels"]] == [[6, 7], [6, -100], [-100, 7]]


def test_images_for_a_text_model_are_an_error_or_named_as_unused(read):
    with pytest.raises(UsageError, match="line 1: the row has images"):
        read("image-for-text-model.jsonl")
    assert "(fields not used: 'images')" in read("image-for-text-model.jsonl", layout="messages")


def test_every_field_that_is_not_used_is_named_wherever_it_first_comes(read, tmp_path):
    rows = [
        {"q": "ba", "all": [{"a": "be"}], "empty": ""},
        {"q": "ba", "all": [{"a": "be", "b": 1}, {"a": "bi"}], "id": 2},
    ]
    preview = read(write_jsonl(tmp_path / "rows.jsonl", rows), prompt_format="{q}", completion_format="{all.0.a}")
    assert "(fields not used: 'all.0.b', 'all.1', 'id')" in preview
    (tmp_path / "rows.csv").write_text("id,prompt,blank,completion,note\n1,ba,,be,\n2,bi,,bo,late\n")
    assert "(fields not used: 'id', 'note')" in read(tmp_path / "rows.csv")


@pytest.mark.parametrize(
    "text",
    [
        "Content\n\nIt was late, and the boat had gone.\nWe waited.\n",
        "Question, answer\nand so on, and so on, and so on.\nNobody listened.\n",
        "He sent a letter, text, and more, in that order.\nShe sent none, of any, kind, at all.\n",
    ],
)
def test_prose_is_not_taken_for_a_table(text, read, tmp_path):
    (tmp_path / "story.txt").write_text(text)
    read(tmp_path / "story.txt", add_eos=False, add_bos=False)
    assert read.tokenizer.decode(read.tokens[0]) == text.rstrip()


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


@pytest.fixture
def t5(tmp_path):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.save_pretrained(tmp_path / "t5")
    tiny_seq2seq("t5", len(tokenizer)).save_pretrained(tmp_path / "t5")
    return str(tmp_path / "t5")


def pairs_of(model, path, **flags):
    flags = {"src_lang": "en", "tgt_lang": "de", "eval_fraction": 0} | flags
    rows, _, tokenizer, _ = translation.load_data(
        mbart_translate.Args(model_name_or_path=model, data_path=str(path), **flags)
    )
    return rows, tokenizer


def test_a_translation_memory(t5, tmp_path):
    rows, _ = pairs_of(t5, FAULTS / "memory.tmx")
    assert [*zip(rows["source"], rows["target"], strict=True)] == [
        ("Salt & pepper", "Salz und Pfeffer"),
        ("The water is hot.", "Das Wasser ist heiß."),
    ]
    assert "1 dropped for an empty text" in rows.summary()
    with pytest.raises(UsageError, match=r"Found: 'de', 'en'\. The target language is taken to be fr: see --tgt_lang"):
        pairs_of(t5, FAULTS / "memory.tmx", tgt_lang="fr")
    (tmp_path / "cut.tmx").write_text((FAULTS / "memory.tmx").read_text()[:400])
    with pytest.raises(UsageError, match=r"cut\.tmx as TMX: .*line \d"):
        pairs_of(t5, tmp_path / "cut.tmx")


def test_a_control_string_in_a_translation_stays_text_even_in_a_unigram_vocabulary(t5, tmp_path):
    rows, tokenizer = pairs_of(t5, write_jsonl(tmp_path / "rows.jsonl", [{"en": "is </s> un", "de": "un</s>tidy"}]))
    for name, text in (("input_ids", "is </s> un"), ("labels", "un</s>tidy")):
        assert rows[name][0].tolist().count(1) == 1 and tokenizer.decode(rows[name][0][:-1]) == text


def test_an_export_remembers_its_source_prefix(t5, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"en": "un", "de": "tidy"}])
    flags = {"model_name_or_path": t5, "data_path": data, "src_lang": "en", "tgt_lang": "de", "max_steps": 1}
    train(TRANSLATE, flags | {"source_prefix": "is ", "output_dir": tmp_path / "run"})
    spy = edited(
        GENERATE, tmp_path, prelude("def framed(texts, _, frame, **more): raise UsageError([*map(frame, texts)])")
    )
    assert "['is un', 'is un']" in refused(
        spy, {"model_name_or_path": tmp_path / "run/model", "prompt": ["un", "is un"]}
    )


@pytest.mark.parametrize(("script", "added"), [(CAUSAL_LM, "used"), (CAUSAL_LM, "pad"), (CLASSIFY, "pad")])
def test_the_embeddings_grow_for_added_tokens(script, added, tmp_path):
    start, tokenizer = save_tiny(tmp_path / "start", "llama"), byte_tokenizer()
    tokenizer.add_tokens(["<new>"]) if added == "used" else tokenizer.add_special_tokens({"pad_token": "<new pad>"})
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"text": "ba <new>" + " be" * n, "label": n % 2} for n in range(4)])
    flags = {"model_name_or_path": start, "tokenizer_name": tmp_path / "tokenizer", "data_path": rows, "max_steps": 2}
    flags |= {"eval_data_path": rows, "learning_rate": 0, "output_dir": tmp_path / "run"}
    assert f"the embeddings grow from {len(tokenizer) - 1} to {len(tokenizer)}" in train(
        script, flags | {"stop_after_step": 1}
    )
    assert "after step 1" in train(script, flags)
    before, after = (weights(folder)["model.embed_tokens.weight"] for folder in (start, tmp_path / "run/model"))
    assert torch.equal(after[:-1], before) and transformers.AutoConfig.from_pretrained(
        tmp_path / "run/model"
    ).vocab_size == len(after)


def test_a_config_and_a_tokenizer_make_a_new_model(tmp_path):
    tiny_config("gpt2", 400, num_hidden_layers=3).save_pretrained(tmp_path / "config")
    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    flags = {"config_name": tmp_path / "config", "data_path": FAULTS / "late-field.jsonl", "max_steps": 1}
    assert "--config_name needs --tokenizer_name" in refused(CAUSAL_LM, flags)
    train(CAUSAL_LM, flags | {"tokenizer_name": tmp_path / "tokenizer", "output_dir": tmp_path / "run"})
    assert json.loads((tmp_path / "run/model/config.json").read_text())["n_layer"] == 3


def test_a_bare_tokenizer_file_such_as_kogpt2s_keeps_its_own_rules_and_special_tokens(tmp_path):
    bpe = Tokenizer(
        models.BPE({token: at for at, token in enumerate(["<s>", "</s>", "<usr>", "<pad>", "▁", "가"])}, [])
    )
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    bpe.save(str(tmp_path / "tokenizer.json"))
    tiny_config("gpt2", 6, bos_token_id=0, eos_token_id=1, pad_token_id=3).save_pretrained(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).eos_token == "<|endoftext|>"
    tokenizer = load_named(transformers.AutoTokenizer, str(tmp_path), "model_name_or_path")
    assert (tokenizer.eos_token, tokenizer.pad_token, len(tokenizer), tokenizer("가")["input_ids"]) == (
        "</s>",
        "<pad>",
        6,
        [4, 5],
    )


@pytest.mark.parametrize(("ranks", "fsdp"), [(1, False), (2, True)])
def test_an_export_has_the_names_and_shapes_that_save_pretrained_gives(ranks, fsdp, tmp_path):
    start = save_model(tmp_path / "start", byte_tokenizer(), "mixtral", num_local_experts=2, num_experts_per_tok=2)
    flags = {"model_name_or_path": start, "data_path": FAULTS / "late-field.jsonl", "max_steps": 2, "fsdp": fsdp}
    flags |= {"eval_data_path": flags["data_path"], "mixed_precision": "no", "num_samples": 0, "learning_rate": 1e-2}
    train(CAUSAL_LM, flags | {"output_dir": (run := tmp_path / "run")}, ranks)
    assert weights(run / "model").keys() == weights(Path(start)).keys() != weights(run / "checkpoint-2").keys()
    model = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    torch.testing.assert_close(model.state_dict(), weights(run / "checkpoint-2"), rtol=0, atol=0)

    train(CAUSAL_LM, flags | {"output_dir": run, "do_train": False}, ranks)
    (again,) = run.glob("eval-*/results.json")
    assert json.loads(again.read_text())["eval_loss"] == json.loads((run / "results.json").read_text())["eval_loss"]


def test_a_longrope_model_scores_short_and_long_rows_in_one_batch_as_it_scores_each_alone(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [8.0] * 8, "factor": 10.0}
    shape = {"rope_parameters": rope, "original_max_position_embeddings": 16, "initializer_range": 0.3}
    stock = transformers.AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "phi", "phi3", **shape))
    rows = [torch.arange(size, 2 * size)[None] for size in (8, 40, 12)]
    data = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": row[0].tolist()} for row in rows])
    flags = {"model_name_or_path": tmp_path / "phi", "do_train": False, "eval_data_path": data, "num_samples": 0}
    train(CAUSAL_LM, flags | {"mixed_precision": "no", "output_dir": tmp_path / "run"})
    losses = [row["loss"] for row in read_jsonl(tmp_path / "run/predictions.jsonl")]
    assert losses == pytest.approx([stock(row, labels=row).loss.item() for row in rows], rel=1e-5)
