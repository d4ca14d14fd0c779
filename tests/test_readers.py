import csv
import gzip
import io
import json
import random

import pytest

from rawloop import UsageError
from rawloop.data import files
from rawloop.data.columns import Column
from rawloop.data.prepare import aligned_rows, read_texts, text_rows
from rawloop.data.records import Source, read_records
from rawloop.text.translation import pair_column

PAIRS = [
    ["你好，世界。", "Hello, world."],
    ["空", "null"],
    ["不适用", "NA"],
    ["邦德", "007"],
    ["一\u2028二", "one\x85two"],
]
OBJECTS = [{"zh": zh, "en": en} for zh, en in PAIRS]


def table(rows=PAIRS, header=("zh", "en"), delimiter=",", end="\n", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=end, **options).writerows([header, *rows] if header else rows)
    return text.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def listed(rows):
    return [[rows["source"][row], rows["target"][row]] for row in range(len(rows))]


def read(path, source=None, target=None, **options):
    columns = {"source": pair_column("source", source, "zh_CN"), "target": pair_column("target", target, "en_XX")}
    return listed(text_rows(Source(str(path), **options), columns))


SAME_RECORDS = {
    "clean.csv": table(),
    "bom.csv": table().encode("utf-8-sig"),
    "excel-unicode.txt": table(delimiter="\t", end="\r\n").encode("utf-16"),
    "crlf.csv": table(end="\r\n"),
    "cr.csv": table(end="\r"),
    "semicolons.csv": table(delimiter=";"),
    "sep-line.csv": "sep=;\n" + table(delimiter=";"),
    "all-quoted.tsv": table(delimiter="\t", quoting=csv.QUOTE_ALL),
    "blank-rows.csv": "\n" + table().replace("\n", "\n\n,\n  \n"),
    "title.csv": "My corpus,\nExported on Monday, by hand\n\n" + table(),
    "no-header.tsv": table(header=None, delimiter="\t"),
    "no-header-semicolons.csv": table(header=None, delimiter=";"),
    "header-case.csv": table(header=(" ZH ", "En")),
    "language-names.csv": table([pair[::-1] for pair in PAIRS], header=("English", "中文")),
    "extra-columns.csv": table([[1, en, zh, ""] for zh, en in PAIRS], header=("", "target", "source", "notes")),
    "concatenated.csv": table(PAIRS[:2]) + "\ufeff" + table(PAIRS[2:]),
    "table.txt": table(delimiter="|"),
    "zipped.csv.gz": gzip.compress(table().encode(), mtime=0),
    "lines.jsonl": json_lines(OBJECTS),
    "lines.json": "\n" + json_lines(OBJECTS).replace("\n", "\r\n\r\n"),
    "lines.txt": json_lines(OBJECTS),
    "nested.jsonl": json_lines({"id": 1, "translation": row} for row in OBJECTS),
    "array.json": json.dumps(OBJECTS, indent=2).encode("utf-16"),
    "array.jsonl": json.dumps(OBJECTS),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}),
    "lists.json": json.dumps(PAIRS),
}


@pytest.mark.parametrize("name", SAME_RECORDS)
def test_files_as_people_save_them_give_the_same_records(name, tmp_path):
    assert read(write(tmp_path / name, SAME_RECORDS[name])) == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "source", "target"),
    [
        ("a.tsv", table([[en, zh, "CC-BY"] for zh, en in PAIRS], header=None, delimiter="\t"), "1", "0"),
        ("a.csv", "A title\n" + table(), "0", "1"),
        ("a.csv", table(header=("Source Text", "My  Translation")), "source_text", "my translation"),
        ("a.jsonl", json_lines({"a": {"b": zh}, "c.d": en} for zh, en in PAIRS), "a.b", "c.d"),
        ("a.jsonl", json_lines([7, zh, en] for zh, en in PAIRS), "1", "2"),
    ],
    ids=range(5),
)
def test_columns_by_number_or_name(name, content, source, target, tmp_path):
    assert read(write(tmp_path / name, content), source, target) == PAIRS


@pytest.mark.parametrize(
    "rows",
    [
        [["一。", '"One, he said.'], ["二。", "Two."], ["三。", 'Three."'], ["四。", "Four."]],
        [['"一。', "One."], ["二。", "Two."]],
        [["一。", '"One," she said.'], ["二。", '"Two."']],
        [["一。", '"One."'], ["二。", "Two."]],
    ],
)
def test_bare_quotes_in_a_tsv_stay_text_and_swallow_nothing(rows, tmp_path):
    assert read(write(tmp_path / "a.tsv", "zh\ten\n" + "".join("\t".join(row) + "\n" for row in rows))) == rows


@pytest.mark.parametrize("seed", range(150))
def test_random_text_survives_any_way_of_saving_it(seed, tmp_path):
    draw = random.Random(seed)
    pieces = ["猫", "한", "a", "b c", ",", ";", "|", "\t", '"', "\n", "\u2028", "\\", "'", "null", "😀", "{", "#"]

    def text():
        return "x" + "".join(draw.choices(pieces, k=draw.randint(0, 6))) + "."

    rows = [[text(), text()] for _ in range(draw.randint(1, 30))]
    objects = [{"zh": zh, "en": en} for zh, en in rows]
    content = draw.choice(
        [
            *(table(rows, delimiter=delimiter, end=draw.choice(["\n", "\r\n"])) for delimiter in ",;\t"),
            json_lines(objects),
            json.dumps(objects, indent=draw.choice([None, 1])),
        ]
    ).encode(draw.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
    assert read(write(tmp_path / "a.txt", draw.choice([bytes, gzip.compress])(content))) == rows


@pytest.mark.parametrize("seed", range(150))
def test_a_damaged_file_is_read_or_refused_but_never_crashes(seed, tmp_path):
    draw = random.Random(seed)
    name, content = draw.choice(list(SAME_RECORDS.items()))
    data = bytearray(content if isinstance(content, bytes) else content.encode())
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(len(data))
        data[at : at + draw.randint(0, 9)] = draw.choice([b'"', b"\n", b",", b"\xff", b"\0", b"[", b"}", b"\r", b"1"])
    try:
        rows = read(write(tmp_path / name, bytes(data)))
    except UsageError as error:
        assert name in str(error)
    else:
        assert rows and all(source and target for source, target in rows)


@pytest.mark.parametrize(("encoding", "text"), [("gb18030", "我们今天去学校。"), ("cp949", "오늘 학교에 갑니다.")])
def test_a_legacy_encoding_is_asked_for_and_never_guessed(encoding, text, tmp_path):
    content = table([["a.", "b."], [text, "School."]])
    path = write(tmp_path / "a.csv", content.encode(encoding))
    with pytest.raises(UsageError, match=rf"line 3: not valid utf-8.*--encoding.*{encoding}"):
        read(path)
    assert read(path, encoding=encoding)[1] == [text, "School."]
    for marked in ("utf-8-sig", "utf-16", "utf-32"):
        assert read(write(tmp_path / "marked.csv", content.encode(marked)), encoding=encoding)[1] == [text, "School."]
    with pytest.raises(UsageError, match="unknown encoding 'gb1830'"):
        read(path, encoding="gb1830")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", table()), ("a.csv", table(header=("中文", "English"))), ("a.json", json.dumps(OBJECTS))],
    ids=["table", "Chinese first", "JSON in ASCII"],
)
def test_wide_unicode_without_a_byte_order_mark_is_asked_for_too(name, content, encoding, tmp_path):
    path = write(tmp_path / name, content.encode(encoding))
    for asked in (None, "utf-16"):
        with pytest.raises(UsageError, match=r"line \d: .*--encoding.*utf-16-le"):
            read(path, encoding=asked)
    assert read(path, encoding=encoding) == read(write(tmp_path / "plain.csv", table()))


def test_the_encoding_that_is_given_holds_even_if_the_bytes_are_also_utf_8(tmp_path):
    path = write(tmp_path / "a.csv", table([["é" * 9, "Nine."]]))
    assert read(path, encoding="cp1252") == [["Ã©" * 9, "Nine."]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "a.csv is empty"),
        ("a.json", " \n", "a.json is empty"),
        ("a.csv", "zh,en\n", "only a header"),
        ("a.csv", "zh,de\n一,eins\n", "line 1: give --target_column.*Found: 'zh', 'de'"),
        ("a.tsv", "一。\tOne.\tCC-BY\n", "give --source_column"),
        ("a.txt", "One line.\nAnother line.\n", "give --source_column"),
        ("a.csv", "left,right\n一。,One.\n", "--header true or --header false"),
        ("a.csv", "zh,en,en\n一,one,uno\n", "2 columns are named 'en'"),
        ("a.csv", "zh,en\n一,one\n二\n", "line 3: 1 column"),
        ("a.csv", 'zh,en\n一,"one\nmore"\n二,two, too\n', "line 4: 3 column.*double quotes"),
        ("a.csv", 'zh,en\n一,"one\n二,two\n', "line 2: broken quoting"),
        ("a.jsonl", '{"zh": "一", "en": "one"}\n\n{"zh": "二", "en": \n', "line 3: not valid JSON"),
        ("a.jsonl", '{"zh": "一", "en": "one"}\n{"zh": "二"}\n', "line 2: no field 'en'"),
        ("a.jsonl", '{"zh": "一", "en": ["one"]}\n', "line 1: the target should be text"),
        ("a.jsonl", '{"zh": "\\ud83d", "en": "one"}\n', "line 1: .*surrogate"),
        ("a.json", '["one", "two"]', "record 1: expected an object"),
        ("a.json", '{"train": [{"zh": 1}], "test": [{"zh": 2}]}', "several lists"),
        ("a.json", "[" * 100_000, "deeper than the limit of 100"),
        ("a.jsonl", '{"zh": "一", "en": "one", "x": ' + "[" * 101 + "]" * 101 + "}", "deeper than the limit of 100"),
        ("a.csv.gz", gzip.compress(table().encode(), mtime=0)[:-20], "gzip file is damaged"),
        ("a.csv", b"PK\x03\x04\x14\0\0\0\x08\0", "Excel workbook"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(name, content, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        read(write(tmp_path / name, content))


def test_the_header_flag_settles_doubt(tmp_path):
    path = write(tmp_path / "a.csv", "left,right\n一。,One.\n")
    assert read(path, header=True) == [["一。", "One."]]
    assert read(path, header=False) == [["left", "right"], ["一。", "One."]]


def test_a_large_cell_is_read_and_a_line_beyond_the_limit_is_refused(tmp_path):
    assert len(read(write(tmp_path / "a.csv", table([["长" * 500_000, "long"]])))[0][0]) == 500_000
    path = write(tmp_path / "b.csv.gz", gzip.compress(b"zh,en\n" + b"x" * (files.MAX_RECORD_CHARS + 1), 1, mtime=0))
    with pytest.raises(UsageError, match="line 2: longer than the limit"):
        read(path)


def test_a_folder_or_glob_is_read_in_natural_order_each_file_with_its_own_header(tmp_path):
    write(tmp_path / "part-2.csv", table(PAIRS[:2]))
    write(tmp_path / "part-10.csv", table([pair[::-1] for pair in PAIRS[2:]], header=("en", "zh"), delimiter=";"))
    write(tmp_path / "README.txt", "Not data.")
    write(tmp_path / "._part-2.csv", b"\0\5")
    assert read(tmp_path) == read(tmp_path / "part-*.csv") == PAIRS
    with pytest.raises(UsageError, match=r"Did you mean part-2\.csv"):
        read(tmp_path / "prat-2.csv")


def test_aligned_files_keep_their_alignment_across_blank_lines(tmp_path):
    def aligned(first, second):
        sources = (Source(str(write(tmp_path / name, text))) for name, text in (("zh", first), ("en", second)))
        return aligned_rows(*sources, ["source", "target"])

    rows = aligned('一\r\n\r\n三\u2028叁\r\n"四\r\n\r\n', "one\ntwo\nthree\rdrei\nfour")
    assert listed(rows) == [["一", "one"], ["三\u2028叁", "three\rdrei"], ['"四', "four"]]
    assert rows.counts == {"dropped for an empty text": 1}
    with pytest.raises(UsageError, match=r"zh has 3 lines but .*en has 2"):
        aligned("一\n二\n三\n", "one\ntwo\n")
    with pytest.raises(UsageError, match="en is empty"):
        aligned("一\n", "")


def test_parquet_files_and_datasets_with_configs_and_splits(tmp_path):
    datasets = pytest.importorskip("datasets")
    for split, rows in (("train", OBJECTS), ("test", OBJECTS[:2])):
        datasets.Dataset.from_dict({"translation": rows}).to_parquet(tmp_path / f"{split}.parquet")
    card = "---\nconfigs:\n- config_name: zh-en\n  data_files:\n  - {split: train, path: train.parquet}\n"
    write(tmp_path / "README.md", card + "  - {split: test, path: test.parquet}\n---\n")
    assert read(tmp_path / "train.parquet") == read(tmp_path, dataset_config="zh-en") == PAIRS
    assert read(tmp_path, dataset_config="zh-en", split="test") == PAIRS[:2]
    with pytest.raises(UsageError, match=r"neither a file nor a loadable dataset.*dev"):
        read(tmp_path, split="dev")
    with pytest.raises(UsageError, match="as Parquet"):
        read(write(tmp_path / "broken.parquet", "text"))


def test_only_what_looks_like_a_hub_name_goes_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    names = ["Helsinki-NLP/opus-100", "wmt19", "data/trian", "pairs.csv", "./pairs", "a/b/c", "part-*"]
    assert [name for name in names if Source(name).is_dataset] == names[:2]


def test_optional_columns_are_found_below_a_row_of_group_names(tmp_path):
    (tmp_path / "clips.csv").write_text("File,Details,Details\npath,caption,width\na.mp4,A bird,640\n")
    columns = [Column("", usual=("path",)), Column("", "width", optional=True), Column("", "height", optional=True)]
    ((_, cells),) = read_records(Source(str(tmp_path / "clips.csv")), columns)
    assert cells == ["a.mp4", "640", None]


def test_texts_to_run_a_model_on_are_all_kept_and_none_is_an_error(tmp_path):
    for name, text in {
        "lines.txt": "a, b\n\n c\n",
        "table.csv": "id,prompt\n1,a\n2,\n",
        "none.csv": "prompt\n",
    }.items():
        (tmp_path / name).write_text(text)
    assert read_texts(str(tmp_path / "lines.txt"), None, None) == ["a, b", "", " c"]
    assert read_texts(str(tmp_path / "table.csv"), None, None) == ["a", ""]
    with pytest.raises(UsageError, match="holds no text"):
        read_texts(str(tmp_path / "none.csv"), None, None)


@pytest.mark.parametrize("split", [None, "train"], ids=["file", "dataset"])
def test_a_struct_has_only_its_own_keys_and_a_dotted_name_finds_a_null(split, tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = [{"calls": [{"to": {"a": [1, None]}}, {"to": {}}], "pair": {"zh": "一"}}]
    rows.append({"calls": [{"to": {"b": {"c": 0}}}, {"to": {"b": {"d": ""}}}, None], "pair": {"zh": "二", "en": "two"}})
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "train.parquet")
    source = Source(str(tmp_path if split else tmp_path / "train.parquet"), split=split)
    found = [values for _, values in read_records(source, [Column("", name) for name in ("calls", "pair", "pair.en")])]
    assert found == [[row["calls"], row["pair"], row["pair"].get("en")] for row in rows]


def test_the_nulls_of_a_map_and_of_a_json_column_are_meant(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    objects = [{"a": None, "b": 1}, {"c": 2}]
    columns = {"map": arrow.array(objects, arrow.map_(arrow.string(), arrow.int64()))}
    columns["json"] = arrow.array([*map(json.dumps, objects)], arrow.json_())
    parquet.write_table(arrow.table(columns), tmp_path / "a.parquet")
    records = read_records(Source(str(tmp_path / "a.parquet")), [Column("", name) for name in columns])
    assert [values for _, values in records] == [[one, one] for one in objects]
