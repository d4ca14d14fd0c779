"""Load a causal language model, and continue prompts with it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from rawloop.attention import without_cudnn_attention
from rawloop.models.experts import autocast_experts
from rawloop.models.forward import wants_router_loss
from rawloop.models.loading import load_model
from rawloop.models.probes import refuse_non_causal
from rawloop.precision import autocast_to_fit


def load_decoder(
    name: str | None,
    config: Any,
    tokenizer: Any,
    *,
    revision: str | None = None,
    dtype: Any = torch.float32,
    will_train: bool = True,
    kind: Any = AutoModelForCausalLM,
    keep_adapter: bool = False,
) -> Any:
    """Return the named model, or a random one if `name` is None. Seed torch first.

    It is set to stop generating at every token that training teaches it to end with.
    """
    model = load_model(
        kind, name, config, revision=revision, dtype=dtype, keep_adapter=keep_adapter, may_be_new=will_train
    )
    refuse_non_causal(model)
    set_stop_tokens(model, config, tokenizer)
    autocast_experts(model)
    return model


def set_stop_tokens(model: Any, config: Any, tokenizer: Any) -> None:
    """Give the model's generation config the run's stop tokens, and a padding token if it has none."""
    stops = [tokenizer.eos_token_id, getattr(config, "eos_token_id", None), model.generation_config.eos_token_id]
    stops = [token for item in stops for token in (item if isinstance(item, list) else [item]) if token is not None]
    model.generation_config.eos_token_id = list(dict.fromkeys(stops)) or None
    if model.generation_config.pad_token_id is None:
        model.generation_config.pad_token_id = pad_id(tokenizer)
    model.generation_config._from_model_config = False


def pad_id(tokenizer: Any) -> int:
    """Any token will do: padding is masked by position, never by its number, so it may equal EOS."""
    return next(token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if token is not None)


def padded_prompts(prompts: Sequence[Sequence[int]], fill: int, side: str) -> dict[str, Tensor]:
    """Return `input_ids` and `attention_mask` for `generate`, padded on the "left" or the "right"."""
    rows = [torch.tensor(np.asarray(prompt), dtype=torch.long) for prompt in prompts]
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side=side)
    return {"input_ids": pad_sequence(rows, True, fill, padding_side=side), "attention_mask": mask}


def cache_of(output: Any) -> dict[str, Any]:
    """Return a forward's cache as the keyword argument that the next one takes. Its name depends on the family."""
    return {name: value for name, value in output.items() if name in ("cache", "cache_params", "past_key_values")}


@contextmanager
def generating(model: Any) -> Iterator[None]:
    """Enter this to generate, where every token brings a new shape.

    LoRA keeps a frozen 16-bit base beside fp32 norms, and the two run together only under autocast.
    """
    frozen = (weight for weight in model.parameters() if not weight.requires_grad)
    with without_cudnn_attention(), autocast_to_fit(frozen, model.device), ExitStack() as hooks:
        if wants_router_loss(model.config):  # it would be computed for each token, from a mask that does not fit
            hooks.enter_context(model.register_forward_pre_hook(_without_router_loss, with_kwargs=True))
        yield


def _without_router_loss(model: Any, inputs: Any, options: dict[str, Any]) -> Any:
    return inputs, options | {"output_router_logits": False}


def prompt_tokens(text: str, tokenizer: Any) -> list[int]:
    r"""Tokenise a prompt from the command line, where `\n` is a line break. An empty one is just BOS."""
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    tokens = tokenizer(text.replace("\\n", "\n"), verbose=False)["input_ids"]
    if tokens[-1:] == [tokenizer.eos_token_id] and not text.endswith(tokenizer.eos_token):
        tokens.pop()  # added by the tokenizer, and it would end the text before it began
    return tokens or [start]
