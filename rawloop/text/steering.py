"""Logits processors that steer generation: DExperts (Liu et al., 2021) and DIRECTOR (Arora et al., 2022)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LogitsProcessor,
    LogitsProcessorList,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from rawloop.errors import UsageError
from rawloop.models.decoder import cache_of
from rawloop.models.loading import load_named
from rawloop.models.rope import rope_reach
from rawloop.sampling.stock_generate import continue_prompts
from rawloop.sampling.uncached import has_good_cache

HEAD_NAME = "director_head"  # the name under which a DIRECTOR head is saved


def director_head(model: Any, folder: str | None = None) -> tuple[nn.Linear, bool]:
    """Return the head saved in `folder` and True; if there is none, a new one with no opinion yet, and False."""
    vocabulary, width = model.get_output_embeddings().weight.shape
    head = nn.Linear(width, vocabulary)
    path = Path(folder or "").expanduser() / f"{HEAD_NAME}.safetensors"
    if saved := folder is not None and path.is_file():
        head.load_state_dict(load_file(path))
    else:
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
    return head, saved


class _Director(LogitsProcessor):
    def __init__(self, head: nn.Linear, toward: int, gamma: float) -> None:
        self.head, self.sign, self.gamma = head, 1 if toward else -1, gamma
        self.hidden = torch.empty(0)

    def remember(self, module: nn.Module, inputs: tuple[Tensor]) -> None:
        self.hidden = inputs[0][:, -1]

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        # log(1 - sigmoid(x)) is logsigmoid(-x).
        steer = nn.functional.logsigmoid(self.sign * self.head(self.hidden.to(self.head.weight.dtype)).float())
        return (scores.log_softmax(-1) + self.gamma * steer).log_softmax(-1)


@contextmanager
def director_decoding(model: Any, head: nn.Linear, *, toward: int, gamma: float) -> Iterator[LogitsProcessorList]:
    """Yield the `logits_processor` for `model.generate` that steers toward class 0 or 1."""
    processor = _Director(head, toward, gamma)
    with model.get_output_embeddings().register_forward_pre_hook(processor.remember):
        yield LogitsProcessorList([processor])


def continue_steered(
    model: Any, head: nn.Linear, prompts: Sequence[Sequence[int]], *, toward: int, gamma: float, **options: Any
) -> list[list[int]]:
    """As `continue_prompts`, steered toward class 0 or 1."""
    with director_decoding(model, head, toward=toward, gamma=gamma) as processors:
        return continue_prompts(model, prompts, logits_processor=processors, **options)


class _DExperts(LogitsProcessor):
    def __init__(self, experts: list[Any], alpha: float, limits: LogitsProcessorList) -> None:
        self.experts, self.alpha, self.limits = experts, alpha, limits
        self.latest_mask: Tensor | None = None
        self.before: Tensor | None = None

    def remember(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self.latest_mask = kwargs.get("attention_mask")

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if self.before is None or not torch.equal(self.before, input_ids[:, :-1]):  # another batch of prompts begins
            self.caches: list[Any] = [{}, {}]
            self.mask, self.seen = self.latest_mask, 0
        mask = torch.ones_like(input_ids)
        if self.mask is not None:
            mask[:, : self.mask.shape[1]] = self.mask
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        inputs = {"input_ids": input_ids[:, self.seen :], "position_ids": positions[:, self.seen :]}
        logits = []
        for index, expert in enumerate(self.experts):
            if has_good_cache(expert) and input_ids.shape[1] <= rope_reach(expert, 1):
                output = expert(**inputs, attention_mask=mask, use_cache=True, **self.caches[index])
                self.caches[index] = cache_of(output)
                logits.append(output.logits[:, -1].float())
            else:
                rows = [tokens[is_real][None] for tokens, is_real in zip(input_ids, mask.bool(), strict=True)]
                logits.append(torch.cat([expert(row, use_cache=False).logits[:, -1] for row in rows]).float())
        self.before, self.seen = input_ids, input_ids.shape[1]
        # The base model chooses the candidates, so that the experts cannot promote a token that makes no sense.
        return self.limits(input_ids, scores) + self.alpha * (logits[0] - logits[1])


@contextmanager
def dexperts_decoding(
    model: Any, expert: Any, anti_expert: Any, *, alpha: float, top_k: int, top_p: float
) -> Iterator[LogitsProcessorList]:
    """Yield the `logits_processor` for `model.generate`, without beams and with top-k and top-p off."""
    limits = LogitsProcessorList()
    if top_k:
        limits.append(TopKLogitsWarper(top_k))
    if top_p < 1:
        limits.append(TopPLogitsWarper(top_p))
    processor = _DExperts([expert, anti_expert], alpha, limits)
    with model.register_forward_pre_hook(processor.remember, with_kwargs=True):
        yield LogitsProcessorList([processor])


def load_expert(name: str, flag: str, model: Any, tokenizer: Any) -> Any:
    """Return an expert or an anti-expert for this base model. One with another vocabulary is refused."""
    expert = load_named(AutoModelForCausalLM, name, flag).to(model.device)
    same_tokens = load_named(AutoTokenizer, name, flag).get_vocab() == tokenizer.get_vocab()
    if not same_tokens or expert.config.vocab_size != model.config.vocab_size:
        raise UsageError(f"--{flag}: its vocabulary is not the base model's. All three must share one.")
    return expert


def continue_with_experts(
    model: Any, expert: Any, anti_expert: Any, prompts: Sequence[Sequence[int]], **options: Any
) -> list[list[int]]:
    """As `continue_prompts`, steered by DExperts. The options include its `alpha`, `top_k` and `top_p`."""
    steering = {name: options.pop(name) for name in ("alpha", "top_k", "top_p")}
    if options.get("do_sample"):  # the processor applies these limits itself, to the base model's scores
        options |= {"top_k": 0, "top_p": 1.0}
    with dexperts_decoding(model, expert, anti_expert, **steering) as processors:
        return continue_prompts(model, prompts, logits_processor=processors, num_beams=1, **options)
