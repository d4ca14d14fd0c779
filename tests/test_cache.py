import gc
import os
import resource
import signal
import sys
import time

import pytest
from launch import on_ranks
from tiny import literal_rows, mbart50_tokenizer, t5_tokenizer

from rawloop import UsageError
from rawloop.data import cache, progress
from rawloop.data.cache import cached_rows
from rawloop.data.columns import Column
from rawloop.data.fields import fields_of
from rawloop.data.prepare import BATCH_ROWS, hold_out, text_rows, token_rows
from rawloop.data.records import Source, content_digest


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAWLOOP_CACHE", str(tmp_path / "cache"))


def numbers(marker, die=False):
    def produce(counts):
        with marker.open("a") as file:
            file.write("built\n")
        yield {"ids": [[1, 2], []], "text": ["一", ""]}
        time.sleep(0.3)
        if die:
            os.kill(os.getpid(), signal.SIGKILL)
        counts["cut"] += 1
        yield {"ids": [[3]], "text": ["three"]}

    rows = cached_rows("key", produce)
    assert [ids.tolist() for ids in rows["ids"]] == [[1, 2], [], [3]] and list(rows["text"]) == ["一", "", "three"]
    assert rows.counts == {"cut": 1}


def test_processes_that_start_together_build_once(tmp_path):
    on_ranks(3, numbers, tmp_path / "marker")
    assert (tmp_path / "marker").read_text() == "built\n"


def test_a_build_that_was_killed_or_truncated_is_made_again(tmp_path):
    on_ranks(1, numbers, tmp_path / "marker", True, succeeds=False)
    numbers(tmp_path / "marker")
    os.truncate(next(tmp_path.glob("cache/*/ids.values")), 4)
    numbers(tmp_path / "marker")
    assert (tmp_path / "marker").read_text() == "built\n" * 3


def test_an_unusable_cache_folder_names_the_variable(tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(UsageError, match="Set RAWLOOP_CACHE"):
        literal_rows([["a"]], ["text"])


def test_a_file_edited_in_place_is_read_again(tmp_path):
    path = tmp_path / "a.csv"
    for word in ("one", "two"):
        path.write_text(f"text\n{word}\n")
        os.utime(path, (0, 0))
        assert list(text_rows(Source(str(path)), {"text": Column("text_column", "text")})["text"]) == [word]


def test_tokens_are_keyed_by_data_tokenizer_settings_and_code():
    encoded = []

    def encode(batch, counts, tokenizer, limit):
        encoded.append(len(batch["text"]))
        return {"ids": tokenizer(batch["text"], truncation=True, max_length=limit)["input_ids"]}

    def reversed_encode(batch, counts, tokenizer, limit):
        return {"ids": [ids[::-1] for ids in encode(batch, counts, tokenizer, limit)["ids"]]}

    texts, tokenizer = literal_rows([["ba be bi"]] * BATCH_ROWS + [["bo"]], ["text"]), mbart50_tokenizer()
    first = token_rows(texts, encode, tokenizer, limit=9)
    assert first["ids"][BATCH_ROWS].tolist() == tokenizer("bo")["input_ids"]
    assert token_rows(texts, encode, mbart50_tokenizer(), limit=9).digest == first.digest
    assert encoded.count(BATCH_ROWS) == 1
    others = [
        token_rows(texts, encode, tokenizer, limit=4),
        token_rows(texts, encode, t5_tokenizer(), limit=9),
        token_rows(texts, reversed_encode, tokenizer, limit=9),
        token_rows(literal_rows([["ka"]], ["text"]), encode, tokenizer, limit=9),
    ]
    assert len({tuple(rows["ids"][0]) for rows in [first, *others]}) == 5


@pytest.mark.parametrize(
    ("size", "fraction", "held"), [(50, 0.2, 10), (5, 0.01, 1), (19, None, 0), (30_000, None, 1000)]
)
def test_held_out_rows_are_the_rest_in_input_order(size, fraction, held):
    train, valid = hold_out(literal_rows([[str(number)] for number in range(size)], ["text"]), fraction)
    kept, out = ([int(text) for text in part["text"]] if part else [] for part in (train, valid))
    assert len(out) == held and out == sorted(out) and sorted(kept + out) == list(range(size))


@pytest.mark.parametrize(
    "batches",
    [
        [[[0.25], [0.5, 1]]],
        [[[1], [2]], [[]], [[0.1]], [[3]]],  # the first fraction comes in a later batch
        [[[1]], [[2**40]]],
        [[0.25, 2]],
    ],
    ids=str,
)
def test_numbers_keep_their_values(batches):
    rows = cached_rows(["numbers", batches], lambda counts: ({"x": batch} for batch in batches))
    expected = [item if isinstance(item, list) else [item] for batch in batches for item in batch]
    assert [row.tolist() for row in rows["x"]] == expected


@pytest.mark.parametrize("batches", [[[[None]]], [[[1]], ["a"]], [[["a"]]]], ids=str)
def test_a_column_of_anything_else_is_refused(batches):
    with pytest.raises(UsageError, match="The column 'x'"):
        cached_rows(["others", batches], lambda counts: ({"x": batch} for batch in batches))


def hold_many_entries():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    held = [literal_rows([[f"row {number}"]], ["text"])["text"] for number in range(40)]
    views = [column.values[4:] for column in held]
    del held
    gc.collect()
    assert [view.tobytes().decode() for view in views] == [*map(str, range(40))] and not views[0].flags.writeable


def test_entries_keep_no_file_open_and_their_views_outlive_them():
    on_ranks(1, hold_many_entries)


def print_each_read_and_hash(path):
    cache.SETTLED_SECONDS = 0
    sys.addaudithook(lambda event, given: event == "open" and str(given[0]) == path and print("read", flush=True))
    assert len({content_digest(Source(path)) for _ in range(3)}) == 1


def test_a_file_is_hashed_once_for_all_ranks_and_starts_until_it_changes(tmp_path):
    (path := tmp_path / "a.txt").write_text("one")
    os.utime(path, (0, 0))
    assert [on_ranks(ranks, print_each_read_and_hash, str(path)).count("read") for ranks in (3, 1)] == [1, 0]
    path.write_text("two")
    os.utime(path, (0, 0))
    assert on_ranks(2, print_each_read_and_hash, str(path)).count("read") == 1


def test_long_preparation_gives_lines_when_the_output_is_piped(tmp_path, monkeypatch, capsys):
    def prepare(text):
        (tmp_path / "a.jsonl").write_text(f'{{"text": "{text}"}}\n' * 2)
        fields_of(source := Source(str(tmp_path / "a.jsonl")))
        rows = text_rows(source, {"text": Column("", "text")})
        token_rows(rows, lambda batch, *_: {"size": [*map(len, batch["text"])]}, t5_tokenizer())
        return capsys.readouterr()

    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", float("inf"))
    assert prepare("ba") == ("", "")
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    out, err = prepare("bebe")
    lines = {"hashing: 1 MiB", "finding the fields: 2 rows", "reading: 2 rows", "tokenising: 1 of 2 rows"}
    assert not out and lines <= set(err.splitlines())
