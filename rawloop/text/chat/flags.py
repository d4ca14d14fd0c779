"""The flags that choose a chat template, and say which rows go through it."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from rawloop.data.files import read_text
from rawloop.errors import UsageError, say
from rawloop.models.loading import load_named
from rawloop.run.flags import RecipeFlags, refuse_unused
from rawloop.run.settings import flag
from rawloop.run.tokenizer import early_tokenizer
from rawloop.text.chat.render import stop_tokens
from rawloop.text.chat.template import DEFAULT_DATE, PLAIN_TEMPLATE, ChatTemplate


@dataclass
class TemplateFlags(RecipeFlags):
    chat_template: str | None = flag(None, "A Jinja file, or another model, whose template replaces the tokenizer's.")
    chat_date: str = flag(DEFAULT_DATE, "What a chat template prints as today's date, as YYYY-MM-DD.", fixed=True)
    # Not fixed, because all that it changes is the rows' tokens, which are compared on resuming.
    apply_chat_template: bool | None = flag(
        None, "Send plain text as a user's turn. By default an instruction, question or problem, but not a prompt."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            date.fromisoformat(self.chat_date)
        except ValueError:
            raise UsageError(f"--chat_date must be a date such as {DEFAULT_DATE}, but is {self.chat_date!r}.") from None


def templates_plain_text(args: TemplateFlags, *, is_instruction: bool) -> bool:
    """Whether plain text becomes a chat. By default instructions do, if the model is used through a template."""
    if args.apply_chat_template is not None or not is_instruction:
        return bool(args.apply_chat_template)
    return bool(args.chat_template or early_tokenizer(args).chat_template)


def set_template(args: TemplateFlags, tokenizer: Any, config: Any, *, has_chats: bool, has_prompts: bool) -> None:
    """Give the tokenizer the template that the rows need, and the config its stop tokens."""
    if has_prompts and tokenizer.chat_template and args.apply_chat_template is None:
        say("This model has a chat template, which plain prompts do not get. --apply_chat_template applies it.")
    if not has_chats:
        return refuse_unused(args, "unless rows are chats", "chat_template", "chat_date")
    if args.chat_template:
        _take_template(args.chat_template, tokenizer)
    elif not tokenizer.chat_template:
        say("The tokenizer has no chat template: using a plain one, which is saved with the model.")
        tokenizer.chat_template = PLAIN_TEMPLATE
    add_stop_tokens(config, ChatTemplate(tokenizer))
    if "strftime_now" in str(tokenizer.chat_template):
        say(f"The chat template prints today's date. It is {args.chat_date} for the whole run: see --chat_date.")


def _take_template(name: str, tokenizer: Any) -> None:
    path = Path(name).expanduser()
    if path.suffix in (".jinja", ".j2") or (path.exists() and not path.is_dir()):
        tokenizer.chat_template = read_text(path)
        return
    other = load_named(AutoTokenizer, name, "chat_template")
    if not other.chat_template:
        raise UsageError(f"--chat_template: {name} has no chat template.")
    tokenizer.chat_template, tokenizer.response_template = other.chat_template, vars(other).get("response_template")


def add_stop_tokens(config: Any, template: ChatTemplate) -> None:
    """Make the model, and so its export, stop at every token with which the template ends a reply or a tool call."""
    stops = stops_of(config)
    if lacking := [token for token in stop_tokens(template) if token not in stops]:
        config.eos_token_id = [*lacking, *stops]


def stops_of(config: Any) -> list[int]:
    stops = getattr(config, "eos_token_id", None)
    return [token for token in (stops if isinstance(stops, list) else [stops]) if token is not None]
