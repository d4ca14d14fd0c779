"""The generations that a language-model recipe logs at each evaluation."""

from typing import Any

import torch

from rawloop.data.cache import Rows
from rawloop.data.prepare import spread
from rawloop.loss import IGNORE
from rawloop.tasks.causal_lm import CausalLoss, prompt_tokens
from rawloop.tasks.director import DirectorFlags, DirectorLoss


@torch.no_grad()
def sample_replies(summed_loss: CausalLoss, valid: Rows, tokenizer: Any, args: Any) -> list[dict[str, Any]]:
    """Sample from the given prompts, or else answer a few held-out ones greedily. Every rank must call it."""
    prompts = [prompt_tokens(text, tokenizer) for text in args.sample_prompts for _ in range(args.num_samples)]
    if not args.sample_prompts:
        shown = spread(valid, args.num_samples)
        for tokens, labels in zip(shown["input_ids"], shown["labels"], strict=True):
            first_target = 1 + int((labels[1:] != IGNORE).argmax())
            prompts.append(tokens[: first_target if first_target > 1 else min(8, len(tokens) // 2)].tolist())
    if not prompts:
        return []
    torch.manual_seed(args.seed)  # every rank draws the same, so under FSDP they all stop together
    summed_loss.eval()
    replies = summed_loss.generate(prompts, max_new_tokens=args.max_new_tokens, do_sample=bool(args.sample_prompts))
    summed_loss.train()
    stops = summed_loss.model.generation_config.eos_token_id or []
    return [
        {
            "prompt": tokenizer.decode(prompt),
            "text": tokenizer.decode(reply, skip_special_tokens=True),
            "stopped": reply[-1] in stops,
        }
        for prompt, reply in zip(prompts, replies, strict=True)
    ]


@torch.no_grad()
def sample_steered(summed_loss: DirectorLoss, judge: Any, tokenizer: Any, args: DirectorFlags) -> list[dict[str, Any]]:
    """Sample toward each class from the prompts, or from nothing. Every rank must call it."""
    texts = [text for text in args.sample_prompts or [""] for _ in range(args.num_samples)]
    options = {"max_new_tokens": args.max_new_tokens, "do_sample": True, "no_repeat_ngram_size": 4}
    torch.manual_seed(args.seed)  # every rank draws the same, so under FSDP they all stop together
    summed_loss.eval()
    rows: list[dict[str, Any]] = []
    for toward in (0, 1) if texts else ():
        prompts = [prompt_tokens(text, tokenizer) for text in texts]
        replies = summed_loss.generate(prompts, toward=toward, gamma=args.director_gamma_generate, **options)
        for text, reply in zip(texts, tokenizer.batch_decode(replies, skip_special_tokens=True), strict=True):
            verdict = {"class_1_probability": judge(text + reply)} if judge else {}
            rows.append({"toward": toward, "prompt": text, "text": reply, **verdict})
    summed_loss.train()
    return rows
