"""What the video recipe shows: a preview of the data, and the clips that it generates at each evaluation."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rawloop.cutting import eval_rows
from rawloop.data.cache import Rows
from rawloop.data.prepare import spread
from rawloop.distributed import rank_and_world
from rawloop.errors import say
from rawloop.video.batches import ClipFormat, collate, decode, encode_clip, fixed_draw, read_clip, read_text
from rawloop.video.files import write_mp4
from rawloop.video.trajectories import overlay
from rawloop.video.wan import encode_text


def preview(clips: Rows, form: ClipFormat) -> None:
    """Describe a few clips as the model will see them."""
    shown = spread(clips, 5)
    for index, file in enumerate(shown["file"]):
        objects = len(json.loads(shown["tracks"][index] or "[]")) if form.trajectories else 0
        start, frames = shown["start"][index][0], shown["frames"][index][0]
        say(f"{file}: frames {start} to {start + frames - 1}, {objects} tracked object(s), {shown['caption'][index]!r}")
    say(f"\n{clips.summary()}; every {form.stride} frame(s), at {form.width}x{form.height}")


@torch.no_grad()
def write_samples(
    folder: Path,
    generate: Callable[..., np.ndarray],
    valid: Rows,
    form: ClipFormat,
    pipeline: Any,
    cache: Path | None,
    *,
    count: int,
    dtype: torch.dtype,
    **options: Any,
) -> None:
    """Write held-out clips to `folder`, the truth left of what the model makes. Every rank must call it.

    `generate` is `generate_clip` with its model already given, and `options` go to the pipeline.
    """
    (rank, world), device, length = rank_and_world(), pipeline.vae.device, form.text_length
    blank = read_text("", length, cache) if cache else encode_text(pipeline, "", length)
    for rows in eval_rows(np.ones(min(count, len(valid))), max_rows=1, rank=rank, world=world):
        draw = fixed_draw(rows[0] if rows else 0, form.fewest_frames, form.stride)
        clip = read_clip(valid, draw, form, cache)
        truth = decode(valid, draw, form) if cache else clip
        batch = collate([encode_clip(clip, None if cache else pipeline, length)], [draw], device)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            frames = generate(
                pipeline,
                truth["latents"][0],
                batch["trajectory"][0] if form.trajectories else None,
                latents=batch["noise"],
                prompt_embeds=batch["text"],
                negative_prompt_embeds=blank[None].to(device),
                num_frames=draw.frames,
                **options,
            )
        panels = [truth["latents"], frames]
        if form.trajectories:  # a second row, so that the dots hide nothing
            panels = [np.concatenate([panel, overlay(panel, truth["trajectory"])], axis=1) for panel in panels]
        if rows:
            write_mp4(folder / f"clip-{draw.row}.mp4", np.concatenate(panels, axis=2))
