"""Chat templates, tokenizers and turns, and the files in faults/, which hold rows as people write them."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from tiny import byte_tokenizer

FAULTS = Path(__file__).with_name("faults")
TRL = Path(find_spec("trl").origin).with_name("chat_templates") if find_spec("trl") else None
CHAT_TOKENS = ["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]


def template(name):
    return str((TRL or pytest.skip("needs trl")) / f"{name}.jinja")


def trained(preview):
    return [piece.partition("]]")[0] for piece in preview.split("[[")[1:] if not piece.startswith("trained]]")]


NAMES = sorted(path.stem for path in TRL.glob("*.jinja")) if TRL else []
SPECIAL = re.compile(
    r"<[|｜][^<>\s'\"]+>|<[^<>\s'\"]+\|>|<(?:start|end)_of_\w+>|</?(?:assistant|think)>|\[/?INST]|〈\|\w+\|〉"
)
TOOL_LIST = [
    {
        "type": "function",
        "function": {
            "name": "tide_at",
            "description": "Height of the tide",
            "parameters": {"type": "object", "properties": {"port": {"type": "string", "description": "Which"}}},
        },
    }
]


@cache
def tokenizer_for(name):
    """Bytes, and whatever in the template looks like a special token."""
    tokenizer, source = byte_tokenizer(), (TRL / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer.add_special_tokens({"extra_special_tokens": sorted({*SPECIAL.findall(source), "<|user|>"})})
    tokenizer.chat_template = source
    return tokenizer


END = "<|im_end|>"
ASK, YES, NO = (
    {"role": role, "content": text} for role, text in (("user", "ba"), ("assistant", "be"), ("assistant", "bi"))
)


def turn(role, text):
    return f"<|im_start|>{role}\n{text}{END}\n"


def asking(*turns):
    return "".join(turn(*one) for one in turns) + "<|im_start|>assistant\n"


TREE, FRENCH = ("user", "Name a tree."), ("user", "Put it into French.\nThe door is open.")
