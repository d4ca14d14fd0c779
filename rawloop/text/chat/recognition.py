"""Which of a file's fields hold the prompt, its endings and their context. The whole file decides, not each row."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from rawloop.data.columns import Column
from rawloop.data.fields import Fields
from rawloop.errors import UsageError

TEXT_NAMES = ("text", "content", "document")
# Fields that are a prompt and its completion. The first pair that a file has wins.
PAIRS = [("prompt", "completion"), ("prompt", "response"), ("instruction", "output")]
# Beside a text, these are often just about that text, which is then what is trained.
LESSER_PAIRS = [("question", "answer"), ("instruction", "response"), ("question", "response"), ("query", "response")]
LESSER_PAIRS += [("problem", "solution"), ("problem", "answer")]
INSTRUCTION_NAMES = ("question", "problem", "instruction", "query", "input")
PROMPT_NAMES = ("prompt", *INSTRUCTION_NAMES)
CHAT_NAMES = ("messages", "conversations")
SYSTEM_NAMES = ("system", "system_prompt", "system_message")
# Only a chat has a place for these.
CONTEXT = (
    *SYSTEM_NAMES,
    "history",
    "tools",
    "functions",
    "chat_template_kwargs",
    "enable_thinking",
    "reasoning_effort",
)
# Parts of a question: those that go before it, after it, and nowhere that could be guessed.
BEFORE, AFTER, UNPLACED = ("instruction", "context", "passage", "body"), ("input",), ("choices", "options")
PARTS = (*BEFORE, *AFTER, *UNPLACED)
PICTURES = ("image", "images", "image_name", "image_path", "image_url")
MEDIA = (*PICTURES, "video", "videos", "audio", "audios")
# A file of pictures, in order of preference: the picture, the question about it, and the answer.
IMAGE_NAMES = ("image", "images", "image_name", "image_path", "file_name", "image_url")
QUESTION_NAMES = ("question", "prompt", "instruction", "problem", "query")
ANSWER_NAMES = ("answer", "caption", "completion", "response", "output", "solution")
WHOLE_CHAT = "whole chat"  # a record's key for a conversation that stands beside its prompt


@dataclass(frozen=True)
class Form:
    """How all the rows of one file are read."""

    prompt: str  # the name of the field that holds the prompt, or the whole conversation
    beside: tuple[str, ...]  # the other fields that bear on it
    needs_template: bool
    advice: str  # how to leave out a part of the question on purpose; empty if the user has done so

    @property
    def is_instruction(self) -> bool:
        return self.prompt in INSTRUCTION_NAMES

    def columns(self) -> dict[str, Column]:
        return {name: Column("", usual=(name,), optional=True) for name in self.beside}


def form_of(fields: Fields, prompt: str, answers: Sequence[str], *, advice: str, ignore: Collection[str] = ()) -> Form:
    """Return the form of a file, so that its rows are never half templated and half bare."""
    taken = {prompt, *answers}
    beside = tuple(
        name for name in (*CONTEXT, *PARTS, *MEDIA) if name in fields.filled and name not in {*taken, *ignore}
    )
    has_turns = prompt in CHAT_NAMES or bool(taken & (fields.lists | fields.chats))
    return Form(prompt, beside, has_turns or any(name in CONTEXT for name in beside), advice)


def chat_field(fields: Fields, but: Collection[str] = ()) -> str | None:
    """Return the field that holds the conversation: one with a usual name, or else the only list of messages."""
    others = sorted((fields.chats & fields.lists) - {"history", *but})
    usual = (name for name in CHAT_NAMES if name in fields.anywhere and name not in but)
    return next(usual, others[0] if len(others) == 1 else None)


def chat_about_pictures(fields: Fields) -> str | None:
    """As `chat_field`. But where there is a field for an answer, only a usual name makes a conversation."""
    chat = chat_field(fields)
    return None if chat not in CHAT_NAMES and fields.anywhere & set(ANSWER_NAMES) else chat


def layout_of(fields: Fields) -> str:
    """Return the layout of a file of rows to train on. Fields that every row has count first."""
    for known in (fields.everywhere, fields.anywhere):
        has_text = bool(known & set(TEXT_NAMES))
        if "input_ids" in known:
            return "input_ids"
        if known & set(CHAT_NAMES):
            return "messages"
        if any(map(known.issuperset, PAIRS if has_text else PAIRS + LESSER_PAIRS)):
            return "prompt_completion"
        if has_text:
            return "blocks"
    return "blocks" if chat_field(fields) in (None, "prompt", "chosen", "rejected") else "messages"


def trained_fields(fields: Fields, origin: str, *, has_prompt: bool) -> tuple[str, ...]:
    """Return the names of a prompt and its completion, or the name of a text."""
    options: Sequence[tuple[str, ...]] = PAIRS + LESSER_PAIRS if has_prompt else [(name,) for name in TEXT_NAMES]
    for known in (fields.everywhere, fields.anywhere):
        if names := next(filter(known.issuperset, options), None):
            return names
    raise UsageError(
        f"Cannot tell what to train on: {origin} has {', '.join(map(repr, fields.names[:20]))}. Expected text, "
        "input_ids, messages, or prompt and completion. For other fields give --text_format, or --prompt_format and "
        "--completion_format."
    )


def prompt_form(
    fields: Fields, origin: str, given: str | None, answers: Sequence[Column]
) -> tuple[Form, dict[str, Column]]:
    """Return the form of a file of prompts or pairs, and its columns besides the answers. `given` names the prompt."""
    taken = [fields.name_of(column, origin) for column in answers]
    chat = None if given else chat_field(fields, but=[*taken, *PROMPT_NAMES])
    usual = [name for name in PROMPT_NAMES if name not in taken]
    if chat:  # the conversation is the prompt, unless a field for one has some content
        usual = [*(name for name in usual if name in fields.filled), chat]
    columns = {"prompt": Column("prompt_column", given, tuple(usual), optional=bool(answers) and not given)}
    name = fields.name_of(columns["prompt"], origin)
    if chat and chat in CHAT_NAMES and name != chat:
        columns[WHOLE_CHAT] = Column("", usual=(chat,), optional=True)
        taken.append(chat)
    advice = "" if given else f"give --prompt_column {name or 'NAME'} to say which field is the whole prompt"
    form = form_of(fields, name, taken, advice=advice)
    return form, form.columns() | columns
