"""Turn logits and one random number for each reply into its next token."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rawloop.errors import UsageError
from rawloop.sampling.kv_cache import Reply


@dataclass(frozen=True)
class Draw:
    """The settings apply in the order of transformers' `generate`: the penalty, the temperature, top-k, top-p."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        if not (self.temperature >= 0 and self.top_k >= 0 and 0 < self.top_p <= 1 and self.repetition_penalty > 0):
            raise UsageError("Sampling needs temperature >= 0, top_k >= 0, 0 < top_p <= 1 and repetition_penalty > 0.")

    def history(self, replies: list[Reply], width: int) -> np.ndarray:
        """Return each reply's tokens so far, repeated to this width. Only a penalty needs any."""
        if self.repetition_penalty == 1:
            return np.zeros((len(replies), 0), np.int64)
        return np.stack([np.resize(reply.context + reply.tokens, width) for reply in replies])

    def __call__(self, logits: Tensor, uniform: Tensor, history: Tensor) -> Tensor:
        """Return `[rows, 2]`: each row's token, and its log-probability at the temperature (at 1 if that is 0)."""
        logits = logits.float() if self.temperature in (0, 1) else logits.float() / self.temperature
        scores = logprobs = logits.log_softmax(-1)
        if history.shape[1]:
            used, penalty = logits.gather(1, history), self.repetition_penalty
            scores = logits.scatter(1, history, torch.where(used < 0, used * penalty, used / penalty))
        if self.temperature == 0:
            tokens = scores.argmax(-1, keepdim=True)
        else:
            cumulative = self._shares(scores).cumsum_(-1)
            tokens = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
            tokens = tokens.clamp(max=logits.shape[1] - 1)
        return torch.cat([tokens.float(), logprobs.gather(1, tokens)], 1)  # one tensor, so one host read

    def _shares(self, scores: Tensor) -> Tensor:
        shares = scores.softmax(-1)
        if not self.top_k and self.top_p == 1:
            return shares
        best = shares.topk(min(self.top_k or shares.shape[1], shares.shape[1])).values
        likelier = best.cumsum(-1) - best
        is_kept = likelier < self.top_p * best.sum(-1, keepdim=True)
        least = best[:, -1:] if self.top_p == 1 else best.where(is_kept, 1).amin(-1, keepdim=True)
        return shares.where(shares >= least, 0)
