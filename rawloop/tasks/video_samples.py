"""For recipes copied from 0.1. The functions in `rawloop.video` take plain values instead of the settings."""

from pathlib import Path
from typing import Any

import torch

from rawloop import video
from rawloop.data.cache import Rows
from rawloop.tasks.sampling import evaluating


def write_samples(
    folder: Path,
    flow_loss: Any,
    valid: Rows,
    args: video.VideoFlags,
    encoders: Any,
    cache: Path | None,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    if not args.num_samples:
        return
    form, pipeline = (
        video.clip_format(args, flow_loss.rules),
        encoders or video.load_encoders(args, device, dtype, text=False),
    )
    options = {"num_inference_steps": args.num_inference_steps, "guidance_scale": args.guidance_scale}
    with evaluating(flow_loss):
        video.write_samples(
            folder, flow_loss.generate, valid, form, pipeline, cache, count=args.num_samples, dtype=dtype, **options
        )
