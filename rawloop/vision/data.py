"""Captions, questions and conversations, with or without images, to rows of `input_ids`, `labels` and `file`."""

import json
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from functools import lru_cache
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rawloop.data.cache import Columns, Rows
from rawloop.data.columns import Column
from rawloop.data.fields import fields_of
from rawloop.data.media import checked_rows, file_hash
from rawloop.data.prepare import as_list, as_text, converted_rows, tokenizer_key
from rawloop.data.records import Source
from rawloop.data.templates import fill, template_fields
from rawloop.errors import UsageError
from rawloop.loss import IGNORE
from rawloop.text.chat import encode_as_history
from rawloop.text.messages import Messages, as_messages
from rawloop.text.template import ChatTemplate
from rawloop.vision.flags import DatasetFlags
from rawloop.vision.images import read_image

IMAGE_NAMES = ("image", "images", "image_name", "image_path", "file_name")
QUESTION_NAMES = ("question", "prompt", "instruction")
ANSWER_NAMES = ("answer", "caption", "completion", "response", "output")
CAPTION_PROMPT = "Describe the image."
MARKER = "<image>"


def read_chats(source: Source, flags: DatasetFlags) -> Rows:
    """Return each row's `messages`, in which `images` counts those that begin a turn, and its `images`, as JSON."""
    known = fields_of(source).anywhere
    is_chat = not flags.answer_column and bool(known & {"conversations", "messages"})
    is_caption = "caption" in known and not known & set(QUESTION_NAMES) and not flags.question_column
    prompt = flags.prompt_format or (CAPTION_PROMPT if is_caption else None)
    # Conversations mix rows with and without an image. Elsewhere a column that was named, or is needed, must exist.
    optional = is_chat or not (flags.image_column or flags.image_folder or is_caption)
    columns = {"images": Column("image_column", flags.image_column, IMAGE_NAMES, optional)}
    if is_chat:
        columns["messages"] = Column("", usual=("conversations", "messages"))
    else:
        columns["answer"] = Column("answer_column", flags.answer_column, ANSWER_NAMES)
        if prompt is None:
            columns["question"] = Column("question_column", flags.question_column, QUESTION_NAMES)
            if "instruction" in known and not flags.question_column:  # half of an Alpaca prompt must not be lost
                columns["input"] = Column("", "input", optional=True)
        columns |= {f"{{{name}}}": Column("prompt_format", name) for name in template_fields(prompt or "")}

    def convert(record: dict[str, Any], where: str) -> dict[str, str] | str:
        paths = record.pop("images")
        images = [as_text(path, "image", where) for path in (paths if isinstance(paths, list) else [paths])]
        images = [path for path in images if path]
        if is_chat:
            messages = as_messages(as_list(record["messages"], "conversations", where), where)
        else:
            texts = {name: as_text(value, name, where) for name, value in record.items()}
            fields = {name.strip("{}"): text for name, text in texts.items()}
            question = fill(prompt, fields) if prompt else f"{texts['question']}\n{texts.get('input', '')}".strip()
            messages = [{"role": "user", "content": question}, {"role": "assistant", "content": texts["answer"]}]
        if not any(turn["role"] == "assistant" and turn["content"].strip() for turn in messages):
            return "dropped for an empty answer"
        if any("\n" in path for path in images):
            raise UsageError(f"{where}: an image's path holds a line break.")
        if not images and (is_caption or any(MARKER in turn["content"] for turn in messages if turn["role"] == "user")):
            return "dropped for naming no image"
        return {"messages": json.dumps(_place_images(messages, len(images), where)), "images": json.dumps(images)}

    return converted_rows(source, columns, convert, ["vision", prompt, is_caption])


def _place_images(messages: Messages, count: int, where: str) -> Messages:
    """Move each marked image to the start of its turn. Unmarked ones begin the first question."""
    questions = [turn for turn in messages if turn["role"] == "user"]
    for turn in questions:
        if marks := turn["content"].count(MARKER):
            turn |= {"images": marks, "content": turn["content"].replace(MARKER, "").strip()}
    marked = sum(turn.get("images", 0) for turn in questions)
    if count and (not questions or marked not in (0, count)):
        raise UsageError(f"{where}: {count} image(s), but the user's turns have {marked} {MARKER} marker(s).")
    if count and not marked:
        questions[0]["images"] = count
    return messages


def template_of(processor: Any) -> ChatTemplate:
    return _template_of(processor, str(processor.chat_template))


@lru_cache(maxsize=4)
def _template_of(processor: Any, source: str) -> ChatTemplate:
    return ChatTemplate(processor.tokenizer, processor)


def process(processor: Any, chats: list[Messages], images: list[list[Any]], *, ask: bool = False) -> dict[str, Any]:
    """Return the processor's tensors for these conversations, padded on the right."""
    template, start = template_of(processor), processor.tokenizer.bos_token
    texts = [template.render(messages, ask=ask) for messages in chats]
    options = {"padding": True, "padding_side": "right", "return_tensors": "pt"}
    if start and texts[0].startswith(start):  # the rule of transformers' own apply_chat_template
        options["add_special_tokens"] = False
    return dict(processor(text=texts, images=images if any(images) else None, **options))


def images_of(rows: Rows, row: int) -> list[Any]:
    return [read_image(Path(path)) for path in rows["file"][row].split("\n") if path]


def tokenize(chats: Rows, folder: Path, processor: Any, max_length: int) -> Rows:
    """Run every row through the processor once, which opens its images and shows how many tokens they become."""
    files = [[folder / path for path in json.loads(paths)] for paths in chats["images"]]

    def produce(counts: Counter[str]) -> Iterator[Columns]:
        rows = tqdm(zip(chats["messages"], files, strict=True), "checking", len(files), False, delay=1, disable=None)
        for messages, paths in rows:
            row = _encode(json.loads(messages), paths, processor, max_length, counts)
            yield {name: [value] for name, value in row.items()}

    key = [tokenizer_key(processor.tokenizer), processor.to_json_string(), processor.chat_template, max_length]
    return checked_rows(chats, files, produce, key)


def _encode(messages: Messages, paths: list[Path], processor: Any, limit: int, counts: Counter[str]) -> dict[str, Any]:
    row: dict[str, Any] = {"fault": "", "detail": "", "hash": "", "input_ids": [], "labels": [], "targets": [0]}
    try:
        images = [read_image(path) for path in paths]
    except UsageError as error:
        kind = "corrupt" if all(path.exists() for path in paths) else "missing"
        return row | {"fault": f"dropped for a {kind} image", "detail": str(error)}
    template = template_of(processor)
    chat = encode_as_history(messages, template)
    short, trained = chat.tokens, chat.trained
    counts.update(sorted(chat.notes))
    if template.control.protect(messages) != messages:
        counts["with a special token's string, read as that token"] += 1
    try:
        tokens = process(processor, [messages], [images])["input_ids"][0].tolist()
    except (ValueError, IndexError, StopIteration) as error:
        raise UsageError(
            f"The processor refuses the row that starts {messages[0]['content'][:60]!r}: {error}"
        ) from None

    # The processor grows each image's placeholder into many tokens. All else is the same, so labels carry over.
    tail = next(
        (n for n, pair in enumerate(zip(short[::-1], tokens[::-1], strict=False)) if pair[0] != pair[1]), len(short)
    )
    blocks = [(len(short) - tail, len(tokens) - tail, tail)]
    if any(trained[: len(short) - tail]):
        blocks = list(SequenceMatcher(None, short, tokens, autojunk=False).get_matching_blocks())
    labels = [IGNORE] * len(tokens)
    for there, here, size in blocks:
        labels[here : here + size] = [short[at] if trained[at] else IGNORE for at in range(there, there + size)]
    if sum(label != IGNORE for label in labels) != sum(trained):
        raise UsageError("This processor changes the text of replies, so their tokens cannot be found.")

    image_token = getattr(processor, "image_token_id", None)
    images_end = max([len(tokens) - tail, *(at + 1 for at, token in enumerate(tokens) if token == image_token)])
    targets = sum(label != IGNORE for label in labels[1:limit])
    if images and images_end > limit:
        return row | {"fault": f"dropped because {limit} tokens would cut through an image"}
    if not targets:
        return row | {"fault": f"dropped with nothing to train within {limit} tokens"}
    counts[f"cut to {limit} tokens"] += len(tokens) > limit
    kept = {"input_ids": tokens[:limit], "labels": labels[:limit], "targets": [targets]}
    return row | kept | {"hash": "".join(map(file_hash, paths))}
