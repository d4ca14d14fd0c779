"""The layouts of language-model data: from records to examples, each a JSON value that is ready to tokenise."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any, Literal

from rawloop.data.cache import BRANCHES, Columns, Rows, cached_rows
from rawloop.data.columns import Column
from rawloop.data.fields import Fields, fields_of
from rawloop.data.files import MAX_RECORD_CHARS, find_files, read_lines, suffix_of
from rawloop.data.prepare import as_list, as_number, as_text, converted_rows
from rawloop.data.records import Source, is_filled, is_plain_text, source_key
from rawloop.data.templates import fill, parse_filter, template_fields
from rawloop.errors import UsageError
from rawloop.run.flags import Flags, refuse_unused
from rawloop.run.settings import flag
from rawloop.text.labels import as_label, class_number
from rawloop.text.messages import Messages, as_messages, as_tools, from_history

Layout = Literal["auto", "blocks", "text", "input_ids", "prompt_completion", "messages", "turns"]
TEXT_NAMES = ("text", "content", "document")
# Fields that give a layout away, and the formats that go with them. The first that fits wins.
PAIR_FORMATS = {
    ("prompt", "completion"): ("{prompt}", "{completion}"),
    ("prompt", "response"): ("{prompt}", "{response}"),
    ("instruction", "input", "output"): ("{instruction}\n{input}\n", "{output}"),
    ("instruction", "output"): ("{instruction}\n", "{output}"),
    ("question", "answer"): ("{question}\n", "{answer}"),
}
MASKS = ("attention_mask", "completion_mask", "assistant_masks")
IMAGE_NAMES = ("image", "images")
PIECE_CHARS = 20_000


@dataclass
class LayoutFlags(Flags):
    layout: Layout = flag("auto", "By default recognised from the fields and the format flags.", fixed=True)
    text_format: str | None = flag(None, r"Each row's text, such as 'topic: {label}\n{text}'.", fixed=True)
    prompt_format: str | None = flag(None, "The part of each row that is read but not trained.", fixed=True)
    completion_format: str | None = flag(None, "The part that is trained.", fixed=True)
    turn_markers: tuple[str, ...] = flag((), "Text is cut into turns before each of these.", fixed=True)
    reply_marker: str | None = flag(None, "The turns that start with this are trained.", fixed=True)
    row_filter: str | None = flag(None, "Keep only some rows, such as 'label >= 0.5'.", fixed=True)
    label_names: tuple[str, ...] = flag((), "What a format's {label} says for 0, 1, ...", fixed=True)
    apply_chat_template: bool = flag(
        False, "Train each prompt and completion as a user's turn and a reply.", fixed=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for first, second in (("prompt_format", "completion_format"), ("turn_markers", "reply_marker")):
            if bool(getattr(self, first)) != bool(getattr(self, second)):
                raise UsageError(f"--{first} and --{second} go together. Give both.")
        if self.layout == "turns" and not self.turn_markers:
            raise UsageError("--layout turns needs --turn_markers and --reply_marker.")
        if self.prompt_format:
            refuse_unused(self, "beside --prompt_format", "text_format", "turn_markers")
        if self.layout not in ("auto", "prompt_completion"):
            refuse_unused(self, f"with --layout {self.layout}", "prompt_format")
        if self.layout not in ("auto", "turns"):
            refuse_unused(self, f"with --layout {self.layout}", "turn_markers")
        if self.layout in ("input_ids", "messages", "prompt_completion"):
            refuse_unused(self, f"with --layout {self.layout}", "text_format")
        formats = "".join(filter(None, [self.text_format, self.prompt_format, self.completion_format]))
        if "label" not in template_fields(formats):
            refuse_unused(self, "unless a format holds {label}", "label_names")


def read_examples(source: Source, args: LayoutFlags, numbers: Sequence[str] = ()) -> tuple[str, Rows]:
    """Return a source's layout, and its rows with the column `example` and a column for each field in `numbers`."""
    if is_prose := _is_prose(source, args):
        fields, layout = Fields([], set(), set(), set(), set()), "blocks"
    else:
        fields = fields_of(source)
        layout = _recognise(args, fields)
    known, named_layout = fields.anywhere, layout
    if numbers and layout == "blocks":
        raise UsageError(f"Texts are joined into blocks, which have no {numbers[0]}. Keep them apart: --layout text.")
    if taken := set(numbers) & {"example", "input_ids", "labels", "targets", BRANCHES}:
        raise UsageError(f"The field {min(taken)} cannot be kept, because rawloop makes a column of that name.")
    if is_prose:
        return "blocks", cached_rows(["plain text", source_key(source)], partial(_plain_pieces, source))

    convert: Callable[[dict[str, Any], str], Any]
    has_formats = bool(args.text_format or args.prompt_format)
    found = f"{source.path} has {', '.join(map(repr, fields.names[:20]))}"
    optional: list[str] = []
    if layout == "input_ids":
        needed, optional, convert = ["input_ids"], ["labels", *MASKS], _token_ids
    elif layout == "messages":
        needed = ["conversations" if "conversations" in known and "messages" not in known else "messages"]
        optional, convert = ["system", "tools"], partial(_conversation, needed[0])
    else:
        formats = _formats(args, layout, fields, found)
        needed = [name for text in formats for name in template_fields(text)]
        convert = partial(_formatted, args, layout, formats)
        if not has_formats and "input" in needed:
            optional = ["input"]
        # A system text, earlier turns or lists of messages can only be trained as a chat.
        has_context = args.layout == "auto" and fields.filled & {"system", "history", "tools"}
        is_chat = not has_formats and (has_context or fields.lists & set(needed))
        if layout == "prompt_completion" and (is_chat or args.apply_chat_template):
            layout, convert = "messages", partial(_pair_as_chat, args, formats)
            optional += [] if has_formats else ["system", "history", "tools"]
    if named_layout != "prompt_completion":
        refuse_unused(args, "unless rows have a prompt and a completion", "apply_chat_template")
    if args.layout == "auto" and not has_formats and layout != "blocks":
        optional += IMAGE_NAMES

    filter_field, passes = parse_filter(args.row_filter) if args.row_filter else (None, None)
    named_by = "text_format" if args.text_format else "prompt_format" if args.prompt_format else "layout"
    columns = {name: Column(named_by, name) for name in needed}
    columns |= {name: Column(named_by, name, optional=True) for name in optional if name in known}
    columns |= {name: Column("", usual=(name,)) for name in numbers if name not in columns}
    if filter_field:
        columns.setdefault(filter_field, Column("row_filter", filter_field))

    def example(record: dict[str, Any], where: str) -> dict[str, Any] | str:
        if passes and filter_field and not passes(record[filter_field], where):
            return "left out by --row_filter"
        if images := [name for name in IMAGE_NAMES if name in optional and is_filled(record.get(name))]:
            raise UsageError(
                f"{where}: the row has {images[0]}, which a text model cannot see. Use vision_language.py, or give "
                f"--layout {named_layout} to train on the text alone."
            )
        value = convert(record, where)
        kept = {name: as_number(record[name], name, where) for name in numbers}
        return (
            {"example": as_text(json.dumps(value, ensure_ascii=False), "row", where), **kept}
            if value
            else "dropped for an empty text"
        )

    key = [layout, numbers, {name: getattr(args, name) for name in LayoutFlags.__annotations__}]
    return layout, converted_rows(source, columns, example, key)


def _is_prose(source: Source, args: LayoutFlags) -> bool:
    """Whether the source is files of running text: neither JSON, nor a table that has a column of texts."""
    wants_fields = args.text_format or args.prompt_format or args.turn_markers or args.row_filter
    if args.layout not in ("auto", "blocks") or wants_fields or source.records is not None or source.is_dataset:
        return False
    files = find_files(source.path, source.flag)
    if not all(suffix_of(path) in (".txt", ".md", "") for path in files):
        return False
    if source.header is None and all(is_plain_text(path, source.encoding) for path in files):
        return True
    fields = fields_of(source)
    return _recognise(args, fields) == "blocks" and not fields.anywhere & set(TEXT_NAMES)


def _recognise(args: LayoutFlags, fields: Fields) -> str:
    by_flags = {"prompt_completion": args.prompt_format, "turns": args.turn_markers, "text": args.text_format}
    if args.layout != "auto" or any(by_flags.values()):
        return args.layout if args.layout != "auto" else next(layout for layout, given in by_flags.items() if given)
    for known in (fields.everywhere, fields.anywhere):
        has_text = known & set(TEXT_NAMES)
        # A question and its answer beside a text are often just about that text, which is then what is trained.
        pairs = [names for names in PAIR_FORMATS if "question" not in names or not has_text]
        by_fields = {
            "input_ids": "input_ids" in known,
            "messages": known & {"messages", "conversations"},
            "prompt_completion": any(map(known.issuperset, pairs)),
            "blocks": has_text,
        }
        if any(by_fields.values()):
            return next(layout for layout, fits in by_fields.items() if fits)
    return "blocks"


def _formats(args: LayoutFlags, layout: str, fields: Fields, found: str) -> tuple[str, ...]:
    """Fields that every row has come first. Alpaca's `input` counts as one of them if any row has it."""
    choices = fields.everywhere | (fields.anywhere & {"input"}), fields.anywhere
    options: list[tuple[str, ...]]
    if layout == "prompt_completion":
        if args.prompt_format and args.completion_format:
            return args.prompt_format, args.completion_format
        options = [formats for known in choices for names, formats in PAIR_FORMATS.items() if known.issuperset(names)]
    else:
        usual = [(f"{{{name}}}",) for known in choices for name in TEXT_NAMES if name in known]
        options = [(args.text_format,)] if args.text_format else [*usual]
    if not options:
        raise UsageError(
            f"Cannot tell what to train on: {found}. Expected text, input_ids, messages, or prompt and completion. "
            "For other fields give --text_format, or --prompt_format and --completion_format."
        )
    return options[0]


def _formatted(args: LayoutFlags, layout: str, formats: tuple[str, ...], record: dict[str, Any], where: str) -> Any:
    """Return segments of `[text, is trained, is followed by EOS]`, which are tokenised one by one."""
    # White space between a prompt and its completion is the user's to choose.
    strip = layout != "prompt_completion"
    texts = {
        name: as_text(record.get(name), name, where, strip=strip) for text in formats for name in template_fields(text)
    }
    if args.label_names:
        texts["label"] = args.label_names[class_number(as_label(record["label"], where), args.label_names, where)]
    content = [name for name in template_fields(formats[-1]) if not (name == "label" and args.label_names)]
    if content and not any(texts[name].strip() for name in content):
        return None
    *prompt, text = (fill(template, texts) for template in formats)
    if layout != "turns":
        return [*([part, False, False] for part in prompt), [text, True, True]]
    markers = "|".join(map(re.escape, [*args.turn_markers, str(args.reply_marker)]))
    turns = [turn.strip() for turn in re.split(f"(?={markers})", text.replace("\xa0", " ")) if turn.strip()]
    return [[turn, *[turn.startswith(str(args.reply_marker))] * 2] for turn in turns]


def _conversation(field: str, record: dict[str, Any], where: str) -> Any:
    return with_system_and_tools(as_list(record[field], field, where), record, where)


def _pair_as_chat(args: LayoutFlags, formats: tuple[str, ...], record: dict[str, Any], where: str) -> Any:
    """Of a prompt's turns none is trained. Either side may be a text or a list of messages."""
    sides: list[Any] = [record[names[0]] if (names := template_fields(text)) else None for text in formats]
    if args.prompt_format or not any(isinstance(side, list) for side in sides):
        if (segments := _formatted(args, "prompt_completion", formats, record, where)) is None:
            return None
        sides = [text.strip() for text, _, _ in segments]
    prompt, completion = (
        side if isinstance(side, list) else [{"role": role, "content": as_text(side, role, where)}]
        for side, role in zip(sides, ("user", "assistant"), strict=True)
    )
    untrained = [turn | {"weight": 0} if isinstance(turn, dict) else turn for turn in prompt]
    return with_system_and_tools([*from_history(record.get("history"), where), *untrained, *completion], record, where)


def with_system_and_tools(turns: list[Any], record: dict[str, Any], where: str) -> Messages | dict[str, Any]:
    messages, tools = as_messages(turns, where), as_tools(record.get("tools"), where)
    system = {"role": "system", "content": as_text(record.get("system"), "system", where, strip=False)}
    if messages and system["content"].strip() and messages[0] != system:
        if messages[0]["role"] == "system":
            raise UsageError(f"{where}: the row has both a system field and another system turn. Keep one.")
        messages.insert(0, system)
    return {"messages": messages, "tools": tools} if messages and tools else messages


def _token_ids(record: dict[str, Any], where: str) -> Any:
    tokens = as_list(record["input_ids"], "input_ids", where)
    given = {name: as_list(record[name], name, where) for name in ("labels", *MASKS) if is_filled(record.get(name))}
    for name, values in ({"input_ids": tokens} | given).items():
        if len(values) != len(tokens):
            hint = " Labels are not shifted." if name == "labels" else ""
            raise UsageError(f"{where}: {len(tokens)} input_ids but {len(values)} {name}.{hint}")
        if name in MASKS and (wrong := [value for value in values if value not in (0, 1)]):
            raise UsageError(f"{where}: {name} holds {wrong[0]!r}, which is neither 0 nor 1.")
        allowed = (-100,) if name == "labels" else ()
        if name not in MASKS and (
            wrong := [v for v in values if type(v) is not int or not (0 <= v < 2**31 or v in allowed)]
        ):
            raise UsageError(f"{where}: {name} holds {wrong[0]!r}, which is not a token number.")
    labels = given.get("labels", tokens)
    for mask in (given[name] for name in MASKS if name in given):
        labels = [label if is_trained else -100 for label, is_trained in zip(labels, mask, strict=True)]
    if "attention_mask" in given:
        tokens, labels = ([*compress(values, given["attention_mask"])] for values in (tokens, labels))
    return tokens and [tokens, labels]


def _plain_pieces(source: Source, counts: Counter[str]) -> Iterator[Columns]:
    """Each file is one document. It is cut for tokenising where a word ends a line, which changes no token."""

    def piece(lines: list[str], last: bool) -> Columns:
        return {"example": [json.dumps([["".join(lines), True, last]], ensure_ascii=False)]}

    for path in find_files(source.path, source.flag):
        lines: list[str] = []
        size, seen_text = 0, False
        for number, line in enumerate(read_lines(path, source.encoding)):
            lines.append("\n" + line if number else line)
            size, seen_text = size + len(line), seen_text or bool(line.strip())
            if size >= PIECE_CHARS and line[-1:].strip():
                yield piece(lines, last=False)
                lines, size = [], 0
            elif size + len(lines) >= MAX_RECORD_CHARS // 4:  # every line ends in white space, which stays together
                words = (text := "".join(lines)).rstrip() or text
                yield piece([words], last=False)
                lines, size = [text[len(words) :]], 0
        if not seen_text:
            raise UsageError(f"{path} is empty.")
        yield piece(lines, last=True)
