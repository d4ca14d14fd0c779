"""A research model, its dataset and its collator, as a user would write them: with no rawloop."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, width), nn.Linear(width, 10)
        self.visual = nn.ModuleList([nn.Linear(6, width), nn.Linear(width, width)])

    def forward(self, tokens, labels, pixels=None):
        hidden = self.embed(tokens)
        if pixels is not None:
            hidden = hidden + self.visual[1](self.visual[0](pixels).tanh())[:, None]
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten(), reduction="sum")

    def param_groups(self):
        text = [*self.embed.parameters(), *self.head.parameters()]
        return [{"params": text}, {"params": self.visual.parameters(), "lr_scale": 3.0, "use_weight_decay": False}]


def items(size, pixels=False):
    draw = torch.Generator().manual_seed(size)
    rows = [{"tokens": torch.randint(10, (1 + index % 5,), generator=draw)} for index in range(size)]
    return [row | ({"pixels": torch.randn(6, generator=draw)} if pixels else {}) for row in rows]


class Collator:
    def __call__(self, rows):
        labels = nn.utils.rnn.pad_sequence([row["tokens"] for row in rows], batch_first=True, padding_value=-100)
        pixels = {"pixels": torch.stack([row["pixels"] for row in rows])} if "pixels" in rows[0] else {}
        return {"tokens": (labels + 1) % 10, "labels": labels, "targets": int((labels >= 0).sum()), **pixels}
