"""The layouts of language-model data: from records to examples, each a JSON value that is ready to tokenise."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import compress
from typing import Any, Literal

from rawloop.data.cache import BRANCHES, Columns, Rows, cached_rows
from rawloop.data.columns import Column, loosely
from rawloop.data.fields import Fields, fields_of
from rawloop.data.files import MAX_RECORD_CHARS, find_files, read_lines, suffix_of
from rawloop.data.prepare import as_list, as_number, as_text, converted_rows
from rawloop.data.progress import progress
from rawloop.data.records import Source, is_filled, is_plain_text, source_key
from rawloop.data.templates import fill, parse_filter, template_fields
from rawloop.errors import UsageError
from rawloop.run.flags import refuse_unused
from rawloop.run.settings import flag
from rawloop.run.tokenizer import early_tokenizer
from rawloop.text.chat import forms
from rawloop.text.chat.control import guard_beside
from rawloop.text.chat.encoding import stored
from rawloop.text.chat.flags import TemplateFlags
from rawloop.text.labels import as_label, class_number

Layout = Literal["auto", "blocks", "text", "input_ids", "prompt_completion", "messages", "turns"]
TEXT_NAMES = ("text", "content", "document")
# Fields that are a prompt and its completion. The first that fits wins.
PAIRS = [("prompt", "completion"), ("prompt", "response"), ("instruction", "output")]
# Beside a text, these are often just about that text, which is then what is trained.
LESSER_PAIRS = [("question", "answer"), ("instruction", "response"), ("question", "response"), ("query", "response")]
LESSER_PAIRS += [("problem", "solution"), ("problem", "answer")]
MASKS = ("attention_mask", "completion_mask", "assistant_masks")
PIECE_CHARS = 20_000


@dataclass
class LayoutFlags(TemplateFlags):
    layout: Layout = flag("auto", "By default recognised from the fields and the format flags.", fixed=True)
    text_format: str | None = flag(None, r"Each row's text, such as 'topic: {label}\n{text}'.", fixed=True)
    prompt_format: str | None = flag(None, "The part of each row that is read but not trained.", fixed=True)
    completion_format: str | None = flag(None, "The part that is trained.", fixed=True)
    turn_markers: tuple[str, ...] = flag((), "Text is cut into turns before each of these.", fixed=True)
    reply_marker: str | None = flag(None, "The turns that start with this are trained.", fixed=True)
    row_filter: str | None = flag(None, "Keep only some rows, such as 'label >= 0.5'.", fixed=True)
    label_names: tuple[str, ...] = flag((), "What a format's {label} says for 0, 1, ...", fixed=True)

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
    by_flags = {"prompt_completion": args.prompt_format, "turns": args.turn_markers, "text": args.text_format}
    asked = args.layout if args.layout != "auto" else next((name for name in by_flags if by_flags[name]), "auto")
    is_prose = asked in ("auto", "blocks") and not (args.text_format or args.row_filter) and _is_prose(source, asked)
    layout = "blocks" if is_prose else _recognise(asked, fields_of(source))
    if layout != "prompt_completion" and args.apply_chat_template:
        refuse_unused(args, "unless rows have a prompt and a completion", "apply_chat_template")
    if numbers and layout == "blocks":
        raise UsageError(f"Texts are joined into blocks, which have no {numbers[0]}. Keep them apart: --layout text.")
    if taken := set(numbers) & {"example", "input_ids", "labels", "targets", BRANCHES}:
        raise UsageError(f"The field {min(taken)} cannot be kept, because rawloop makes a column of that name.")
    if is_prose:
        pieces = progress(_plain_pieces(source), "reading", unit="pieces of text")
        return "blocks", cached_rows(["plain text", source_key(source)], lambda counts: pieces)

    fields, form = fields_of(source), None
    formats = [text for text in (args.text_format, args.prompt_format, args.completion_format) if text]
    # A user who names the layout or a format has chosen which fields make the text.
    ignore = () if asked == "auto" else forms.MEDIA
    convert: Callable[[dict[str, Any], str], Any]
    optional: list[str] = []
    guard = prompt_field = None
    if layout == "input_ids":
        needed, optional, convert = ["input_ids"], ["labels", *MASKS], _token_ids
        form = forms.Form("", tuple(name for name in forms.MEDIA if name in fields.filled - {*ignore}), False, "")
    elif layout == "messages":
        needed = [forms.chat_field(fields) or "messages"]
        advice = "give --layout messages to train on the messages alone" if asked == "auto" else ""
        form = forms.form_of(fields, needed[0], [], advice=advice, ignore=ignore)
        convert = partial(_chat, form, None)
    elif layout == "prompt_completion" and not formats:
        needed = [*_pair_names(fields, source.path)]
        prompt_field = needed[0] if needed[0] in fields.filled else None
        advice = "choose the fields with --prompt_format and --completion_format"
        form = forms.form_of(fields, needed[0], needed[1:], advice=advice, ignore=ignore)
        if form.needs_template or args.templates_plain_text(is_instruction=form.is_instruction):
            layout = "messages"
        convert = partial(_chat if layout == "messages" else _bare_pair, form, needed[1])
    else:
        may_guard = formats and layout != "turns" and getattr(args, "control_strings", "auto") != "tokens"
        if may_guard and not args.apply_chat_template:
            guard = guard_beside("".join(formats), early_tokenizer(args))
        formats = formats or [f"{{{_text_name(fields, source.path)}}}"]
        needed = [name for text in formats for name in template_fields(text)]
        convert = partial(_formatted, formats, args.label_names, guard.protect if guard else str)
        if layout == "turns":
            convert = partial(_turns, convert, args.turn_markers, str(args.reply_marker))
        elif args.apply_chat_template:
            form = forms.form_of(fields, "", [], advice="", ignore=[*ignore, *forms.PARTS, *map(loosely, needed)])
            layout, convert = "messages", partial(_formatted_chat, convert, form)

    filter_field, passes = parse_filter(args.row_filter) if args.row_filter else (None, None)
    named_by = "text_format" if args.text_format else "prompt_format" if args.prompt_format else "layout"
    columns = {name: Column(named_by, name) for name in needed} | (form.columns() if form else {})
    columns |= {name: Column(named_by, name, optional=True) for name in optional if name in fields.anywhere}
    columns |= {name: Column("", usual=(name,)) for name in numbers if name not in columns}
    if filter_field:
        columns.setdefault(filter_field, Column("row_filter", filter_field))

    def example(record: dict[str, Any], where: str) -> dict[str, Any] | str:
        if passes and filter_field and not passes(record[filter_field], where):
            return "left out by --row_filter"
        if form and (media := forms.media_in(form, record)):
            raise UsageError(
                f"{where}: the row has {media}, which a text model cannot see. Use vision_language.py for pictures, "
                f"or give --layout {_recognise(asked, fields)} to train on the text alone."
            )
        if prompt_field and record[prompt_field] is None:  # as Parquet holds a row that lacks it
            return "dropped for an empty prompt"
        value = convert(record, where)
        kept = {name: as_number(record[name], name, where) for name in numbers}
        return (
            {"example": as_text(json.dumps(value, ensure_ascii=False), "row", where), **kept}
            if value
            else "dropped for an empty text"
        )

    key = [layout, numbers, {name: getattr(args, name) for name in LayoutFlags.__annotations__}]
    return layout, converted_rows(source, columns, example, [key, form and asdict(form), guard and guard.strings])


def _is_prose(source: Source, asked: str) -> bool:
    """Whether the source is files of running text: neither JSON, nor a table that has a column of texts."""
    if source.records is not None or source.is_dataset:
        return False
    files = find_files(source.path, source.flag)
    if not all(suffix_of(path) in (".txt", ".md", "") for path in files):
        return False
    if source.header is None and all(is_plain_text(path, source.encoding) for path in files):
        return True
    fields = fields_of(source)
    return _recognise(asked, fields) == "blocks" and not fields.anywhere & set(TEXT_NAMES)


def _recognise(asked: str, fields: Fields) -> str:
    if asked != "auto":
        return asked
    for known in (fields.everywhere, fields.anywhere):
        has_text = known & set(TEXT_NAMES)
        by_fields = {
            "input_ids": "input_ids" in known,
            "messages": known & set(forms.CHAT_NAMES),
            "prompt_completion": any(map(known.issuperset, PAIRS if has_text else PAIRS + LESSER_PAIRS)),
            "blocks": has_text,
        }
        if any(by_fields.values()):
            return next(layout for layout, fits in by_fields.items() if fits)
    return "messages" if forms.chat_field(fields) not in (None, "prompt", "chosen", "rejected") else "blocks"


def _pair_names(fields: Fields, origin: str) -> tuple[str, ...]:
    return _first_known(PAIRS + LESSER_PAIRS, fields, origin)


def _text_name(fields: Fields, origin: str) -> str:
    return _first_known([(name,) for name in TEXT_NAMES], fields, origin)[0]


def _first_known(options: Sequence[tuple[str, ...]], fields: Fields, origin: str) -> tuple[str, ...]:
    """Fields that every row has come first."""
    for known in (fields.everywhere, fields.anywhere):
        for names in filter(known.issuperset, options):
            return names
    raise UsageError(
        f"Cannot tell what to train on: {origin} has {', '.join(map(repr, fields.names[:20]))}. Expected text, "
        "input_ids, messages, or prompt and completion. For other fields give --text_format, or --prompt_format and "
        "--completion_format."
    )


def _formatted(
    formats: list[str], label_names: Sequence[str], protect: Callable[[str], str], record: dict[str, Any], where: str
) -> Any:
    """Return segments of `[text, is trained, is followed by EOS]`, which are tokenised one by one."""
    # White space between a prompt and its completion is the user's to choose.
    names, strip = [name for text in formats for name in template_fields(text)], len(formats) == 1
    texts = {name: protect(as_text(record[name], name, where, strip=strip)) for name in names}
    if label_names:
        texts["label"] = label_names[class_number(as_label(record["label"], where), label_names, where)]
    content = [name for name in template_fields(formats[-1]) if not (name == "label" and label_names)]
    if content and not any(texts[name].strip() for name in content):
        return None
    *prompt, text = (fill(template, texts) for template in formats)
    return [*([part, False, False] for part in prompt), [text, True, True]]


def _turns(
    formatted: Callable[..., Any], markers: Sequence[str], reply: str, record: dict[str, Any], where: str
) -> Any:
    if not (segments := formatted(record, where)):
        return None
    pieces = re.split(f"(?={'|'.join(map(re.escape, [*markers, reply]))})", segments[0][0].replace("\xa0", " "))
    return [[turn, *[turn.startswith(reply)] * 2] for turn in map(str.strip, pieces) if turn]


def _bare_pair(form: forms.Form, answer: str, record: dict[str, Any], where: str) -> Any:
    prompt = forms.bare_prompt(form, record[form.prompt], record, where)
    prompt += "\n" if prompt and form.is_instruction else ""
    completion = as_text(record[answer], answer, where, strip=False)
    return completion.strip() and [[prompt, False, False], [completion, True, True]]


def _chat(form: forms.Form, answer: str | None, record: dict[str, Any], where: str) -> Any:
    if answer:
        return stored(*forms.completed(form, record[form.prompt], record[answer], record, where))
    return stored(*forms.whole(form, record[form.prompt], record, where))


def _formatted_chat(formatted: Callable[..., Any], form: forms.Form, record: dict[str, Any], where: str) -> Any:
    segments = formatted(record, where)
    return segments and stored(*forms.completed(form, segments[0][0], segments[1][0], record, where))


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


def _plain_pieces(source: Source) -> Iterator[Columns]:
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
