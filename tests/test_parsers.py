"""Seeded properties of the parsers: what a standard writer wrote is read back, and anything else is read or refused."""

import csv
import gzip
import io
import json
import random
from contextlib import suppress
from dataclasses import asdict, dataclass

import pytest
import torch
import yaml
from tiny import write_jsonl

from rawloop import UsageError, load_checkpoint, save_checkpoint
from rawloop.checkpoint.manifest import read_manifest
from rawloop.data import json_files, long_texts, prepare
from rawloop.data.cache import cached_rows
from rawloop.data.columns import Column
from rawloop.data.files import MAX_RECORD_CHARS, read_lines
from rawloop.data.records import Source, read_records
from rawloop.models.scratch import train_tokenizer
from rawloop.recipes.causal_lm import Args
from rawloop.run import flag, parse_settings
from rawloop.text.chat.messages import as_messages, as_tools
from rawloop.text.lm_layouts import LayoutFlags, read_examples

PIECES = [
    "猫",
    "é",
    "a",
    "b c",
    ",",
    ";",
    "|",
    "\t",
    '"',
    "\n",
    "\\",
    "'",
    "null",
    "😀",
    "{",
    "]",
    "#",
    ": ",
    "1e5",
    "-",
]
WORDS = [
    "role",
    "content",
    "user",
    "assistant",
    "tool",
    "system",
    "tool_calls",
    "function",
    "name",
    "arguments",
    "type",
]
WORDS += ["text", "from", "value", "human", "gpt", "weight", "function_call", "reasoning_content", "image"]


def draws(count=300):
    return map(random.Random, range(count))


def text(draw):
    return "x" + "".join(draw.choices(PIECES, k=draw.randint(0, 8))) + "."


def value(draw, depth=3):
    kind = draw.randrange(8 if depth else 5)
    if kind < 5:
        return [None, draw.random() < 0.5, draw.choice([0, 1, -12345, 2.5e-9]), text(draw), draw.choice(WORDS)][kind]
    items = [value(draw, depth - 1) for _ in range(draw.randint(0, 3))]
    return items if kind == 5 else {draw.choice(WORDS): item for item in items}


def spoilt(draw, content):
    data = bytearray(content)
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(len(data) + 1)
        data[at : at + draw.randint(0, 6)] = draw.choice(
            [*PIECES, "\0", "\r", "[", "}", "&a ", "*a", "!!", ""]
        ).encode()
    return bytes(data)


def mutated(draw, item):
    """Return nested data with one part replaced by anything."""
    if not (isinstance(item, dict | list) and item) or draw.random() < 0.15:
        return value(draw)
    key = draw.choice(list(item) if isinstance(item, dict) else range(len(item)))
    item = item.copy()
    item[key] = mutated(draw, item[key])
    return item


@pytest.fixture
def small_window(monkeypatch):
    monkeypatch.setattr(json_files, "READ_CHARS", 24)  # so that every kind of token meets the window's edge


def test_a_json_document_gives_the_records_that_the_standard_reader_gives(small_window, tmp_path):
    for draw in draws():
        records = [{"id": 1, "x": value(draw)}, *(value(draw) for _ in range(draw.randint(0, 9)))]
        document = draw.choice([records, {"version": 1.25, "data": records, "names": ["a"]}])
        options = {"indent": draw.choice([None, 0, 2]), "ensure_ascii": draw.random() < 0.5}
        (path := tmp_path / "a.json").write_text(json.dumps(document, **options), encoding="utf-8")
        assert [record for _, record in json_files.read_json(path, None)] == records


def test_a_spoilt_json_document_is_refused_if_the_standard_reader_refuses_it(small_window, tmp_path):
    for draw in draws(1000):
        content = spoilt(draw, json.dumps([{"x": value(draw)} for _ in range(4)], indent=1).encode())
        (path := tmp_path / "a.json").write_bytes(content)
        try:
            expected = json.loads(content)
        except ValueError:
            with pytest.raises(UsageError, match=r"a\.json"):
                list(json_files.read_json(path, None))
        else:
            assert [record for _, record in json_files.read_json(path, None)] == expected


def test_a_table_is_read_back_and_a_spoilt_one_gives_rows_or_a_message(tmp_path):
    columns, path = [Column("", "text"), Column("", "label")], tmp_path / "a.csv"
    for draw in draws():
        rows, file = [[text(draw), text(draw)] for _ in range(draw.randint(1, 9))], io.StringIO()
        quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(file, delimiter=draw.choice(",;|"), quoting=quoting).writerows([["text", "label"], *rows])
        path.write_bytes(content := file.getvalue().encode(draw.choice(["utf-8", "utf-16", "utf-32"])))
        assert [cells for _, cells in read_records(Source(str(path)), columns)] == rows
        path.write_bytes(spoilt(draw, content))
        try:
            assert all(len(cells) == 2 for _, cells in read_records(Source(str(path)), columns))
        except UsageError as error:
            assert "a.csv" in str(error)


CHAT = {
    "system": "Be brief.",
    "tools": [{"type": "function", "function": {"name": "add", "parameters": {}}}],
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "1 + 1?"}]},
        {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}], "weight": 1},
        {"from": "observation", "value": "2"},
        {"from": "function_call", "value": '{"name": "add", "arguments": {}}'},
    ],
}


def test_a_plain_chat_is_read_back_and_a_mutated_one_gives_turns_or_a_message():
    for draw in draws(3000):
        chat = [{"role": role, "content": text(draw)} for role in ["user", "assistant"] * draw.randint(1, 3)]
        assert as_messages(chat, "here") == chat
        try:
            turns = as_messages([mutated(draw, draw.choice(CHAT["messages"]))], "here")
            as_tools(mutated(draw, CHAT["tools"]), "here")
        except UsageError as error:
            assert str(error).startswith("here")
        else:
            assert all(isinstance(turn["role"], str) for turn in turns)


def test_mutated_records_of_any_layout_give_rows_or_a_message(tmp_path):
    pair = {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]]}
    records = [CHAT, pair, {"input_ids": [1, 2], "labels": [-100, 2], "attention_mask": [1, 1]}, {"text": "a"}]
    for draw in draws(200):
        record = draw.choice(records)
        path = write_jsonl(tmp_path / "a.jsonl", draw.sample([record, mutated(draw, record)], 2))
        try:
            assert len(read_examples(Source(str(path)), LayoutFlags())[1]) in (1, 2)
        except UsageError as error:
            assert "a.jsonl" in str(error)


@dataclass
class Settings:
    name: str | None = flag(None, "")
    rate: float = flag(0.0, "")
    count: int | None = flag(None, "")
    on: bool = flag(False, "")
    prompts: tuple[str, ...] = flag((), "", commas=False)


def test_settings_are_read_back_and_spoilt_ones_give_settings_or_a_message(tmp_path):
    path = tmp_path / "a.yaml"
    real = yaml.safe_dump(json.loads(json.dumps(asdict(Args())))).encode()
    for draw in draws():
        name = draw.choice([text(draw), "no", "1e-4", "null", None])
        written = Settings(name, draw.random() ** 40, draw.randrange(2**70), draw.random() < 0.5, (text(draw),))
        path.write_text(yaml.safe_dump(asdict(written), allow_unicode=draw.random() < 0.5), encoding="utf-8")
        assert parse_settings(Settings, [str(path)]) == written
        for kind, content in ((Settings, path.read_bytes()), (Args, real))[: 1 + (draw.random() < 0.2)]:
            path.write_bytes(spoilt(draw, content))
            with suppress(UsageError):
                assert isinstance(parse_settings(kind, [str(path)]), kind)


def test_a_manifest_is_read_back_and_a_mutated_one_from_0_1_loads_or_gives_a_message(tmp_path):
    net = torch.nn.Linear(2, 2)
    for draw in draws(20):
        settings = {text(draw): value(draw) for _ in range(3)}
        folder = save_checkpoint(tmp_path, 1, net, settings=settings)
        assert read_manifest(folder)["settings"] == settings
    unchecked = {key: item for key, item in read_manifest(folder).items() if key != "version"}  # as 0.1 wrote it
    for draw in draws(1000):
        (folder / "rawloop.json").write_text(json.dumps(mutated(draw, unchecked)))
        try:
            assert isinstance(load_checkpoint(folder, net, settings=settings), int)
        except UsageError as error:
            assert str(folder) in str(error)


@pytest.mark.parametrize(
    ("name", "before", "after", "line"),
    [
        ("a.txt", "", "\n", 1),
        ("a.jsonl", '{"text": "a"}\n{"text": "', '"}\n', 2),
        ("a.jsonl", '{"text": "', '"}\n', 1),
        ("a.json", '[\n{"text": "a"},\n{"text": "', '"}]', 3),
        ("a.csv", 'text,id\na,1\n"', '",2\n', 3),
    ],
)
def test_a_record_past_the_limit_is_refused_by_file_and_line(name, before, after, line, tmp_path):
    (path := tmp_path / name).write_text(before + "a " * (MAX_RECORD_CHARS // 2 + 9) + after)
    with pytest.raises(UsageError, match=f"{name}, line {line}: .*longer than the limit"):
        read_examples(Source(str(path)), LayoutFlags())


def test_a_document_on_one_line_may_be_longer_than_a_record(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps({"data": [{"text": "a" * 2**20}] * 10}))
    assert len(list(read_records(Source(str(path)), [Column("", "text")]))) == 10


def test_a_gzip_file_that_expands_without_measure_is_refused_before_any_line_is_read(tmp_path):
    (path := tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a\n" * 2**23, mtime=0) * 200)
    with pytest.raises(UsageError, match=r"a\.txt\.gz, line \d+: expands past the limit"):
        next(read_lines(path))


def test_working_in_pieces_changes_neither_tokens_nor_digests(monkeypatch):
    draw = random.Random(0)
    texts = [" ".join(text(draw) for _ in range(size)) for size in (0, 1, 400, 3)]
    tokenizer = train_tokenizer(texts, 400, decoder=True)
    for module in (long_texts, prepare):
        monkeypatch.setattr(module, "PIECE_CHARS", 200)
    assert max(map(len, long_texts.split_long(texts[2]))) <= 100
    assert long_texts.plain_tokens(tokenizer, texts) == tokenizer(texts, add_special_tokens=False)["input_ids"]
    whole = cached_rows("whole", lambda counts: [{"text": texts, "size": [*map(len, texts)]}])
    pieces = cached_rows("pieces", lambda counts: [({"text": [one], "size": [len(one)]} for one in texts)])
    assert (pieces.digest, list(pieces["text"])) == (whole.digest, texts)
