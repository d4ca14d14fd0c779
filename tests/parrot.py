"""A model that gives the same reply to any prompt, under a real chat template."""

from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import transformers
from tiny import byte_tokenizer, tiny_config


def template_named(name):
    if not (trl := find_spec("trl")):
        pytest.skip("needs trl's templates")
    return (Path(trl.origin).with_name("chat_templates") / f"{name}.jinja").read_text(encoding="utf-8")


def save_parrot(folder, pieces, template, *, special=("<|im_end|>",), stops=True):
    """Each piece is one token. After the last, the model stops with the first special token, or else repeats it."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": [*special]})
    tokenizer.add_tokens([transformers.AddedToken(piece, normalized=False) for piece in pieces])
    tokenizer.chat_template = template
    model = transformers.AutoModelForCausalLM.from_config(
        tiny_config("llama", len(tokenizer), max_position_embeddings=2000)
    )
    for weight in model.parameters():
        weight.data.fill_(weight.ndim == 1)
    inputs, head = model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data
    inputs[:, 0] = 1
    chain = tokenizer.convert_tokens_to_ids([*pieces, special[0] if stops else pieces[-1]])
    for place, token in enumerate(chain):
        head[token, place] = 10
    for place, token in enumerate(chain[:-1]):
        inputs[token] = torch.eye(32)[place + 1]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
