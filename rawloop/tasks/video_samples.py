"""The clips that the video recipe generates at each evaluation."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from rawloop.batches import eval_rows
from rawloop.data.cache import Rows
from rawloop.data.video import write_mp4
from rawloop.distributed import rank_and_world
from rawloop.tasks.trajectories import overlay
from rawloop.tasks.video_batches import collate, decode, encode_clip, fixed_draw, read_clip, read_text
from rawloop.tasks.video_flags import VideoFlags
from rawloop.tasks.wan import FlowLoss, encode_text, load_encoders


@torch.no_grad()
def write_samples(
    folder: Path,
    flow_loss: FlowLoss,
    valid: Rows,
    args: VideoFlags,
    encoders: Any,
    cache: Path | None,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    """Write held-out clips to `folder`, the truth left of what the model makes. Every rank must call it."""
    (rank, world), count = rank_and_world(), min(args.num_samples, len(valid))
    if not count:
        return
    pipeline = encoders or load_encoders(args, device, dtype, text=False)
    blank = read_text("", args, cache) if cache else encode_text(encoders, "", args.max_text_seq_length)
    flow_loss.eval()
    for rows in eval_rows(np.ones(count), max_rows=1, rank=rank, world=world):
        draw = fixed_draw(rows[0] if rows else 0, args)
        clip = read_clip(valid, draw, args, flow_loss.rules, cache)
        truth = decode(valid, draw, args) if cache else clip
        batch = collate([encode_clip(clip, encoders, args)], [draw], device)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            frames = flow_loss.generate(
                pipeline,
                truth["latents"][0],
                batch["trajectory"][0] if args.use_trajectories else None,
                latents=batch["noise"],
                prompt_embeds=batch["text"],
                negative_prompt_embeds=blank[None].to(device),
                num_frames=draw.frames,
                num_inference_steps=args.num_inference_steps,
                guidance_scale=args.guidance_scale,
            )
        panels = [truth["latents"], frames]
        if args.use_trajectories:  # a second row, so that the dots hide nothing
            panels = [np.concatenate([panel, overlay(panel, truth["trajectory"])], axis=1) for panel in panels]
        if rows:
            write_mp4(folder / f"clip-{draw.row}.mp4", np.concatenate(panels, axis=2))
    flow_loss.train()
