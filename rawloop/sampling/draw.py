"""Turn logits and one random number for each reply into its next token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rawloop.errors import UsageError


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

    def __call__(self, logits: Tensor, uniform: Tensor, history: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return each row's token, and its log-probability at the temperature alone (at 1 for the likeliest).

        `history` is `[rows, any]` and holds the tokens that each row has so far. Only a penalty needs it.
        """
        logits = logits.float() if self.temperature in (0, 1) else logits.float() / self.temperature
        scores = logprobs = logits.log_softmax(-1)
        if history is not None:
            used, penalty = logits.gather(1, history), self.repetition_penalty
            scores = logits.scatter(1, history, torch.where(used < 0, used * penalty, used / penalty))
        if self.temperature == 0:
            tokens = scores.argmax(-1, keepdim=True)
        else:
            cumulative = self._shares(scores).cumsum_(-1)
            tokens = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
            tokens = tokens.clamp(max=logits.shape[1] - 1)
        return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]

    def _shares(self, scores: Tensor) -> Tensor:
        shares = scores.softmax(-1)
        if not self.top_k and self.top_p == 1:
            return shares
        best = shares.topk(min(self.top_k or shares.shape[1], shares.shape[1])).values
        likelier = best.cumsum(-1) - best
        is_kept = likelier < self.top_p * best.sum(-1, keepdim=True)
        least = best[:, -1:] if self.top_p == 1 else best.where(is_kept, 1).amin(-1, keepdim=True)
        return shares.where(shares >= least, 0)
