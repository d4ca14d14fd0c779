"""The layouts of language-model data: from records to examples with one ending."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import compress
from typing import Any, Literal

from rawloop.data.cache import BRANCHES, WHERE, Columns, Rows, cached_rows
from rawloop.data.columns import Column, loosely
from rawloop.data.fields import fields_of
from rawloop.data.files import MAX_RECORD_CHARS, find_files, read_lines, suffix_of
from rawloop.data.json_files import holds_json
from rawloop.data.prepare import as_list, as_number, as_text, converted_rows
from rawloop.data.progress import progress
from rawloop.data.records import Source, is_filled, source_key, source_names
from rawloop.data.tables import has_header
from rawloop.data.templates import fill, parse_filter, template_fields
from rawloop.errors import UsageError
from rawloop.loss import IGNORE
from rawloop.run.flags import refuse_unused
from rawloop.run.settings import flag
from rawloop.run.tokenizer import early_tokenizer
from rawloop.text.chat import forms
from rawloop.text.chat.control import guard_beside
from rawloop.text.chat.example import Example, as_row, completing, dumps, from_tokens, one_ending, text_turn
from rawloop.text.chat.flags import TemplateFlags, templates_plain_text
from rawloop.text.chat.recognition import MEDIA, PARTS, TEXT_NAMES, Form, chat_field, form_of, layout_of, trained_fields
from rawloop.text.classes import as_label, class_number

Layout = Literal["auto", "blocks", "text", "input_ids", "prompt_completion", "messages", "turns"]
Convert = Callable[[dict[str, Any], str], Example | None]  # given a record and its place; None if it has no text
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
        if bool(self.prompt_format) != bool(self.completion_format):
            raise UsageError("--prompt_format and --completion_format go together. Give both.")
        if bool(self.turn_markers) != bool(self.reply_marker):
            raise UsageError("--turn_markers and --reply_marker go together. Give both.")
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
        if "label" not in template_fields("".join(self.layout_formats())):
            refuse_unused(self, "unless a format holds {label}", "label_names")

    def layout_formats(self) -> list[str]:
        return [text for text in (self.text_format, self.prompt_format, self.completion_format) if text]

    def all_formats(self) -> list[str]:
        """Return every format that a row's text is made with. `ChoiceFlags` has more."""
        return self.layout_formats()


def read_examples(source: Source, args: LayoutFlags, numbers: Sequence[str] = ()) -> tuple[str, Rows]:
    """Return a source's layout, and its rows with the column `example` and a column for each field in `numbers`."""
    asked = _asked_layout(args)
    is_prose = asked in ("auto", "blocks") and not (args.text_format or args.row_filter) and _is_prose(source, asked)
    layout = "blocks" if is_prose else asked
    if layout == "auto":
        layout = layout_of(fields_of(source))
    if layout != "prompt_completion" and args.apply_chat_template:
        refuse_unused(args, "unless rows have a prompt and a completion", "apply_chat_template")
    if numbers and layout == "blocks":
        raise UsageError(f"Texts are joined into blocks, which have no {numbers[0]}. Keep them apart: --layout text.")
    if taken := set(numbers) & {"example", "input_ids", "labels", "targets", "fields", BRANCHES}:
        raise UsageError(f"The field {min(taken)} cannot be kept, because rawloop makes a column of that name.")
    if is_prose:
        pieces = progress(_plain_pieces(source), "reading", unit="pieces of text")
        return "blocks", cached_rows(["plain text", source_key(source)], lambda counts: pieces)

    fields, formats, form = fields_of(source), args.layout_formats(), None
    # A user who names the layout or a format has chosen which fields make the text.
    ignore = () if asked == "auto" else MEDIA
    convert: Convert
    optional: list[str] = []
    guard = prompt_field = None
    if layout == "input_ids":
        needed, optional, convert = ["input_ids"], ["labels", *MASKS], _token_ids
        media = tuple(name for name in MEDIA if name in fields.filled and name not in ignore)
        form = Form(prompt="", beside=media, needs_template=False, advice="")
    elif layout == "messages":
        needed = [chat_field(fields) or "messages"]
        advice = "give --layout messages to train on the messages alone" if asked == "auto" else ""
        form = form_of(fields, needed[0], [], advice=advice, ignore=ignore)
        convert = partial(_chat, form, None)
    elif layout == "prompt_completion" and not formats:
        needed = [*trained_fields(fields, source.path, has_prompt=True)]
        prompt_field = needed[0] if needed[0] in fields.filled else None
        advice = "choose the fields with --prompt_format and --completion_format"
        form = form_of(fields, needed[0], needed[1:], advice=advice, ignore=ignore)
        if form.needs_template or templates_plain_text(args, is_instruction=form.is_instruction):
            layout = "messages"
        convert = partial(_chat if layout == "messages" else _bare_pair, form, needed[1])
    else:
        may_guard = formats and layout != "turns" and args.control_strings != "tokens"
        if may_guard and not args.apply_chat_template:
            guard = guard_beside("".join(formats), early_tokenizer(args))
        formats = formats or ["{" + name + "}" for name in trained_fields(fields, source.path, has_prompt=False)]
        needed = [name for text in formats for name in template_fields(text)]
        convert = partial(_formatted, formats, args.label_names, guard.protect if guard else str)
        if layout == "turns":
            convert = partial(_turns, convert, args.turn_markers, str(args.reply_marker))
        elif args.apply_chat_template:
            form = form_of(fields, "", [], advice="", ignore=[*ignore, *PARTS, *map(loosely, needed)])
            layout, convert = "messages", partial(_formatted_chat, convert, form)

    filter_field, passes = parse_filter(args.row_filter) if args.row_filter else (None, None)
    named_by = "text_format" if args.text_format else "prompt_format" if args.prompt_format else "layout"
    columns = {name: Column(named_by, name) for name in needed} | (form.columns() if form else {})
    columns |= {name: Column(named_by, name, optional=True) for name in optional if name in fields.anywhere}
    columns |= {name: Column("", usual=(name,)) for name in numbers if name not in columns}
    if filter_field:
        columns.setdefault(filter_field, Column("row_filter", filter_field))

    def row_of(record: dict[str, Any], where: str) -> dict[str, Any] | str:
        if passes and filter_field and not passes(record[filter_field], where):
            return "left out by --row_filter"
        if form and (media := forms.media_in(form, record)):
            raise UsageError(
                f"{where}: the row has {media}, which a text model cannot see. Use vision_language.py for pictures, "
                f"or give --layout {layout_of(fields)} to train on the text alone."
            )
        if prompt_field and record[prompt_field] is None:  # as Parquet holds a row that lacks it
            return "dropped for an empty prompt"
        example = convert(record, where)
        kept = {name: as_number(record[name], name, where) for name in numbers}
        place = {WHERE: where.encode(errors="replace").decode()}
        return as_row(example, where) | kept | place if example else "dropped for an empty text"

    flags = [args.layout, formats, args.turn_markers, args.reply_marker, args.row_filter, args.label_names]
    key = [layout, numbers, flags, form and asdict(form), guard and guard.strings, source_names(source)]
    return layout, converted_rows(source, columns, row_of, key)


def _asked_layout(args: LayoutFlags) -> str:
    if args.layout != "auto":
        return args.layout
    implied = {"prompt_completion": args.prompt_format, "turns": args.turn_markers, "text": args.text_format}
    return next((layout for layout, is_given in implied.items() if is_given), "auto")


def _is_prose(source: Source, asked: str) -> bool:
    """Whether the source is files of running text: neither JSON, nor a table that has a column of texts."""
    if source.records is not None or source.is_dataset:
        return False
    files = find_files(source.path, source.flag)
    if not all(suffix_of(path) in (".txt", ".md", "") for path in files):
        return False
    have_fields = (holds_json(path, source.encoding) or has_header(path, source.encoding) for path in files)
    if source.header is None and not any(have_fields):
        return True
    fields = fields_of(source)
    is_blocks = asked == "blocks" or layout_of(fields) == "blocks"
    return is_blocks and not fields.anywhere & set(TEXT_NAMES)


def _formatted(
    formats: list[str], label_names: Sequence[str], protect: Callable[[str], str], record: dict[str, Any], where: str
) -> Example | None:
    """Fill the format of a text, or those of a prompt and its completion."""
    names = [name for text in formats for name in template_fields(text)]
    strip = len(formats) == 1  # white space between a prompt and its completion is the user's to choose
    texts = {name: protect(as_text(record[name], name, where, strip=strip)) for name in names}
    if label_names:
        texts["label"] = label_names[class_number(as_label(record["label"], where), label_names, where)]
    content = [name for name in template_fields(formats[-1]) if not (name == "label" and label_names)]
    if content and not any(texts[name].strip() for name in content):
        return None
    return completing(*(fill(template, texts) for template in formats))


def _turns(
    formatted: Convert, markers: Sequence[str], reply: str, record: dict[str, Any], where: str
) -> Example | None:
    if not (example := formatted(record, where)):
        return None
    before_a_marker = f"(?={'|'.join(map(re.escape, [*markers, reply]))})"
    pieces = re.split(before_a_marker, example.texts()[0].replace("\xa0", " "))
    turns = [text_turn(text, is_reply=text.startswith(reply)) for text in map(str.strip, pieces) if text]
    return one_ending(turns) if turns else None


def _bare_pair(form: Form, answer: str, record: dict[str, Any], where: str) -> Example | None:
    prompt = forms.bare_prompt(form, record[form.prompt], record, where)
    prompt += "\n" if prompt and form.is_instruction else ""
    completion = as_text(record[answer], answer, where, strip=False)
    return completing(prompt, completion) if completion.strip() else None


def _chat(form: Form, answer: str | None, record: dict[str, Any], where: str) -> Example | None:
    if answer:
        return forms.completed(form, record[form.prompt], record[answer], record, where)
    return forms.whole(form, record[form.prompt], record, where)


def _formatted_chat(formatted: Convert, form: Form, record: dict[str, Any], where: str) -> Example | None:
    if not (example := formatted(record, where)):
        return None
    prompt, completion = example.texts()
    return forms.completed(form, prompt, completion, record, where)


def _token_ids(record: dict[str, Any], where: str) -> Example | None:
    tokens = as_list(record["input_ids"], "input_ids", where)
    given = {name: as_list(record[name], name, where) for name in ("labels", *MASKS) if is_filled(record.get(name))}
    for name, values in ({"input_ids": tokens} | given).items():
        if len(values) != len(tokens):
            hint = " Labels are not shifted." if name == "labels" else ""
            raise UsageError(f"{where}: {len(tokens)} input_ids but {len(values)} {name}.{hint}")
        if name in MASKS:
            wrong, fault = [value for value in values if value not in (0, 1)], "neither 0 nor 1"
        else:
            wrong, fault = [value for value in values if not _is_token(value, name)], "not a token number"
        if wrong:
            raise UsageError(f"{where}: {name} holds {wrong[0]!r}, which is {fault}.")
    labels = given.get("labels", tokens)
    for mask in (given[name] for name in MASKS if name in given):
        labels = [label if is_trained else IGNORE for label, is_trained in zip(labels, mask, strict=True)]
    if "attention_mask" in given:
        tokens, labels = ([*compress(values, given["attention_mask"])] for values in (tokens, labels))
    return from_tokens(tokens, labels) if tokens else None


def _is_token(value: Any, column: str) -> bool:
    return type(value) is int and (0 <= value < 2**31 or (column == "labels" and value == IGNORE))


def _plain_pieces(source: Source) -> Iterator[Columns]:
    """Each file is one document. It is cut for tokenising where a word ends a line, which changes no token."""

    def piece(lines: list[str], last: bool) -> Columns:
        turn = text_turn("".join(lines), is_reply=True) | {"unfinished": not last}
        return {"example": [dumps(one_ending([turn]))]}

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
                text = "".join(lines)
                words = text.rstrip() or text
                yield piece([words], last=False)
                lines, size = [text[len(words) :]], 0
        if not seen_text:
            raise UsageError(f"{path} is empty.")
        yield piece(lines, last=True)
