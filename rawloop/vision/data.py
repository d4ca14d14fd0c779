"""Captions, questions and conversations, with or without images, to rows of `input_ids`, `labels` and `file`."""

import copy
import json
import re
from collections import Counter
from dataclasses import asdict
from difflib import SequenceMatcher
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from rawloop.data.cache import BRANCHES, Rows
from rawloop.data.columns import Column
from rawloop.data.fields import fields_of
from rawloop.data.media import checked_rows
from rawloop.data.prepare import as_text, converted_rows, tokenizer_key
from rawloop.data.records import Source
from rawloop.data.templates import fill, template_fields
from rawloop.errors import UsageError
from rawloop.loss import IGNORE
from rawloop.text.chat import forms, recognition
from rawloop.text.chat.control import BREAK, control_strings
from rawloop.text.chat.encoding import chat_columns, restored
from rawloop.text.chat.example import to_json
from rawloop.text.chat.messages import PICTURE, Messages
from rawloop.text.chat.render import Chat, Turn, as_meant, encode_chat, render_turn
from rawloop.text.chat.template import ChatTemplate
from rawloop.trees import shared_start
from rawloop.vision.flags import DatasetFlags
from rawloop.vision.images import INLINE, as_source, read_image

CAPTION_PROMPT = "Describe the image."
MARKER = "<image>"


def read_chats(source: Source, flags: DatasetFlags) -> Rows:
    """Return each row's conversation as `example`, and the sources of its `images`, both as JSON."""
    fields = fields_of(source)
    known = fields.anywhere
    chat = None if flags.answer_column else recognition.chat_about_pictures(fields)
    is_caption = "caption" in known and not known & set(recognition.QUESTION_NAMES) and not flags.question_column
    prompt = None if chat else flags.prompt_format or (CAPTION_PROMPT if is_caption else None)
    # Conversations mix rows with and without an image. Elsewhere a column that was named, or is needed, must exist.
    optional = bool(chat) or not (flags.image_column or flags.image_folder or is_caption)
    columns = {"images": Column("image_column", flags.image_column, recognition.IMAGE_NAMES, optional)}
    if chat:
        columns["question"] = Column("", usual=(chat,))
    else:
        columns["answer"] = Column("answer_column", flags.answer_column, recognition.ANSWER_NAMES)
        if prompt is None:
            columns["question"] = Column("question_column", flags.question_column, recognition.QUESTION_NAMES)
        columns |= {f"{{{name}}}": Column("prompt_format", name) for name in template_fields(prompt or "")}
    names = {key: fields.name_of(column, source.path) for key, column in columns.items()}
    advice = "" if flags.question_column else "remove it" if chat else "choose the fields with --prompt_format"
    ignore = [*names.values(), *recognition.PICTURES, *(recognition.PARTS if prompt else ())]
    form = recognition.form_of(fields, names.get("question", ""), [], advice=advice, ignore=ignore)

    def convert(record: dict[str, Any], where: str) -> dict[str, str] | str:
        listed = record["images"] if isinstance(record["images"], list) else [record["images"]]
        images = [*filter(None, (as_source(image, where) for image in listed))]
        if chat:
            example = forms.whole(form, record["question"], record, where, sees=True)
        else:
            texts = {name: as_text(record[f"{{{name}}}"], name, where) for name in template_fields(prompt or "")}
            question = fill(prompt, texts) if prompt else record["question"]
            if prompt or not (form.beside or question):  # a picture may be all that is asked
                question = [{"role": "user", "content": question or ""}]
            example = forms.completed(form, question, record["answer"], record, where, sees=True)
        if not example or not any(map(_is_answer, example.wholes[0])):
            return "dropped for an empty answer"
        if (placed := _place_images(example.wholes[0], images, where)) is None or (is_caption and not placed):
            return "dropped for naming no image"
        return {"example": json.dumps(to_json(example)), "images": json.dumps(placed)}

    return converted_rows(source, form.columns() | columns, convert, ["vision", prompt, is_caption, asdict(form)])


def _is_answer(turn: dict[str, Any]) -> bool:
    return turn["role"] == "assistant" and bool(turn["content"].strip() or "tool_calls" in turn)


def _place_images(messages: Messages, images: list[str], where: str) -> list[str] | None:
    """Mark in the messages where each picture stands, and return them in that order; None if the row lacks them.

    A picture stands at its part or at its marker. With neither, it begins the first question.
    """
    questions = [turn for turn in messages if turn["role"] == "user"]
    if not any("pictures" in turn for turn in messages):
        for turn in questions:
            turn["content"] = turn["content"].replace(MARKER, PICTURE)
        if questions and not any(PICTURE in turn["content"] for turn in questions):
            questions[0]["content"] = PICTURE * len(images) + questions[0]["content"]
    own = [turn.pop("pictures", None) or [None] * turn["content"].count(PICTURE) for turn in messages]
    if any(pictures for turn, pictures in zip(messages, own, strict=True) if turn["role"] == "assistant"):
        raise UsageError(f"{where}: a reply has an image, which the model could not write.")
    sources = [as_source(picture, where) for pictures in own for picture in pictures]
    if (wanted := sources.count("")) and not images:
        return None
    if wanted != len(images) and sources != images:
        raise UsageError(f"{where}: {len(images)} image(s), but the user's turns have {wanted} {MARKER} marker(s).")
    for turn in messages:
        if leading := re.fullmatch(rf"((?:\s*{PICTURE})+)([^{PICTURE}]*)", turn["content"]):
            turn |= {"content": leading[2].strip(), "images": leading[1].count(PICTURE)}
    spare = iter(images)
    return [source or next(spare) for source in sources]


def count_images(messages: Messages) -> int:
    return sum(turn.get("images", 0) + turn["content"].count(PICTURE) for turn in messages)


def process(processor: Any, texts: list[str], images: list[list[Any]]) -> dict[str, Any]:
    """Return the processor's tensors for these rendered conversations, padded on the right."""
    start = processor.tokenizer.bos_token
    options = {"padding": True, "padding_side": "right", "return_tensors": "pt"}
    if start and texts[0].startswith(start):  # the rule of transformers' own apply_chat_template
        options["add_special_tokens"] = False
    if any(BREAK in text for text in texts):
        processor = copy.copy(processor)
        processor.tokenizer = control_strings(processor.tokenizer).mending
    return dict(processor(text=texts, images=images if any(images) else None, **options))


def images_of(rows: Rows, row: int) -> list[Any]:
    paths = iter(rows["file"][row].split("\n"))
    return [read_image(one if one.startswith(INLINE) else Path(next(paths))) for one in json.loads(rows["images"][row])]


def branches_of(rows: Rows, row: int) -> list[tuple[str, int, np.ndarray]]:
    """Return a row's branches, each with all that it sees: its text, its number of images and its labels.

    The processor takes no trees, so each is a sequence of its own. A token is trained in just one of them.
    """
    labels, forks = rows["labels"][row], rows[BRANCHES][row]
    spans, seen = pairwise([0, *forks[::2], len(labels)]), [0, *forks[1::2]]
    return [
        (text, count, np.append(np.full(before, IGNORE), labels[start:stop]))
        for (text, count), (start, stop), before in zip(
            json.loads(rows["texts"][row])["branches"], spans, seen, strict=True
        )
    ]


def tokenize(chats: Rows, folder: Path, processor: Any, max_length: int, control: str) -> Rows:
    """Run every row through the processor once, which opens its images and shows how many tokens they become."""
    template = ChatTemplate(processor.tokenizer, processor)

    def sources_in(listed: str) -> list[Path | str]:
        return [one if one.startswith(INLINE) else folder / one for one in json.loads(listed)]

    def inspect(row: int, counts: Counter[str]) -> dict[str, Any]:
        sources = sources_in(chats["images"][row])
        return _encode(chats["example"][row], sources, template, max_length, control, counts)

    files = [[one for one in sources_in(listed) if isinstance(one, Path)] for listed in chats["images"]]
    key = [tokenizer_key(processor.tokenizer), processor.to_json_string(), processor.chat_template, max_length, control]
    return checked_rows(chats, files, inspect, key)


def _encode(
    example: str, sources: list[Path | str], template: ChatTemplate, limit: int, control: str, counts: Counter[str]
) -> dict[str, Any]:
    row: dict[str, Any] = {"input_ids": [], "labels": [], "targets": [0], BRANCHES: [], "texts": ""}
    try:
        images = [read_image(source) for source in sources]
    except UsageError as error:
        kind = "corrupt" if all(path.exists() for path in sources if isinstance(path, Path)) else "missing"
        return row | {"fault": f"dropped for a {kind} image", "detail": str(error)}
    messages, extras = restored(example)
    (messages,), extras = as_meant([messages], extras, template, control, counts)
    chat = encode_chat(messages, template, extras)
    counts.update(sorted(chat.notes))
    if images and chat.ends and not count_images(messages[: chat.ends[-1]]):
        return row | {"fault": "dropped because no reply follows their image"}

    # The same tree again, a branch at a time, with each image's placeholder grown into its tokens.
    tree, texts, is_cut = Chat(), [], False
    path: list[int] = []  # all that the last branch sees, itself included
    for end, (start, stop) in zip(chat.ends, pairwise([0, *chat.forks, len(chat.tokens)]), strict=False):
        turn = chat.last if chat.last and end == chat.ends[-1] else render_turn(messages[: end + 1], template, extras)
        count, seen = count_images(messages[:end]), chat.positions[start]
        trained = [False] * seen + chat.trained[start:stop]
        tokens, trained, images_end = _with_images(turn, trained, images[:count], template.owner)
        if count and images_end > limit:
            return row | {"fault": f"dropped because {limit} tokens would cut through an image"}
        first = trained.index(True)
        shared = max(min(shared_start(path, tokens), first - 1, len(path) - 1), 0)
        size = min(len(tokens), limit, shared + 2 * limit - len(tree.tokens))
        is_cut |= size < len(tokens)
        if size > first:
            if path:
                tree.forks.append(len(tree.tokens))
            tree.tokens += tokens[shared:size]
            tree.trained += trained[shared:size]
            tree.positions += range(shared, size)
            texts.append([turn.text, count])
            path = tokens[:size]
    if not any(tree.trained[1:]):
        return row | {"fault": f"dropped with nothing to train within {limit} tokens"}
    counts[f"cut to {limit} tokens"] += is_cut
    asked = template.render(messages[: chat.ends[-1]], extras, ask=True)
    row["texts"] = json.dumps({"branches": texts, "asked": asked, "reply": chat.ends[-1]})
    return row | chat_columns(tree)


def _with_images(
    turn: Turn, trained: list[bool], images: list[Any], processor: Any
) -> tuple[list[int], list[bool], int]:
    """Return the processor's tokens for as much of a turn as `trained` covers, their marks, and where images end."""
    short, beyond = turn.tokens, len(turn.tokens) - len(trained)
    trained = trained + [False] * beyond
    try:
        tokens = process(processor, [turn.text], [images])["input_ids"][0].tolist()
    except (ValueError, IndexError, StopIteration) as error:
        raise UsageError(f"The processor refuses the row that ends {turn.text[-60:]!r}: {error}") from None

    # The processor grows each image's placeholder into many tokens. All else is the same, so marks carry over.
    tail = shared_start(short[::-1], tokens[::-1])
    blocks = [(len(short) - tail, len(tokens) - tail, tail)]
    if any(trained[: len(short) - tail]):
        blocks = list(SequenceMatcher(None, short, tokens, autojunk=False).get_matching_blocks())
    marks = [False] * len(tokens)
    for there, here, size in blocks:
        marks[here : here + size] = trained[there : there + size]
    if sum(marks) != sum(trained):
        raise UsageError("This processor changes the text of replies, so their tokens cannot be found.")
    image_token = getattr(processor, "image_token_id", None)
    images_end = max([len(tokens) - tail, *(at + 1 for at, token in enumerate(tokens) if token == image_token)])
    return tokens[: len(tokens) - beyond], marks[: len(tokens) - beyond], images_end
