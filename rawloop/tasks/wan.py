"""For recipes copied from 0.1. Newer ones write this loss themselves."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rawloop.batches import Batch
from rawloop.video.wan import Rules, generate_clip, load_encoders, load_transformer, predict_velocity, read_rules

__all__ = ["FlowLoss", "load_encoders", "load_transformer", "read_rules"]


class FlowLoss(nn.Module):
    """Returns each clip's mean squared error over its noisy frames."""

    def __init__(self, model: Any, rules: Rules) -> None:
        super().__init__()
        self.model, self.rules = model, rules

    def forward(self, batch: Batch) -> Tensor:
        clean, noise, level = batch["latents"], batch["noise"], batch["level"].view(-1, 1, 1, 1, 1)
        sigma = self.rules.shift * level / (1 + (self.rules.shift - 1) * level)
        sigmas = torch.cat([torch.zeros_like(sigma), sigma.expand(-1, -1, clean.shape[2] - 1, -1, -1)], dim=2)
        velocity = predict_velocity(
            self.model, (1 - sigmas) * clean + sigmas * noise, sigmas, batch, self.rules.timesteps
        )
        return (velocity - (noise - clean))[:, :, 1:].square().flatten(1).mean(1)

    def generate(self, pipeline: Any, first_frame: np.ndarray, trajectory: Tensor | None, **options: Any) -> np.ndarray:
        return generate_clip(self.model, pipeline, first_frame, trajectory, **options)
