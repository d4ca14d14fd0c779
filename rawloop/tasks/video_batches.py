"""For recipes copied from 0.1. The functions in `rawloop.video` take plain values instead of the settings."""

from pathlib import Path
from typing import Any

from torch import Tensor

from rawloop import video
from rawloop.data.cache import Rows
from rawloop.video import VideoFlags, clip_format, collate, fill_cache
from rawloop.video.batches import Draw
from rawloop.video.wan import Rules

__all__ = ["Draw", "collate", "encode_clip", "fill_cache", "fixed_draw", "read_clip", "step_draws"]


def step_draws(step: int, clips: Rows, batch_size: int, args: VideoFlags, rules: Rules) -> list[Draw]:
    return video.step_draws(
        step,
        clips,
        clip_format(args, rules),
        batch_size=batch_size,
        seed=args.seed,
        levels=args.train_sampling_steps,
        faster_chance=args.faster_motion_prob,
        blank_caption_chance=args.text_mask_ratio,
        blank_image_chance=args.noised_image_dropout,
    )


def fixed_draw(row: int, args: VideoFlags) -> Draw:
    return video.fixed_draw(row, args.train_frame_num_range[0], args.sample_accelerate_factor)


def read_clip(clips: Rows, draw: Draw, args: VideoFlags, rules: Rules, cache: Path | None) -> dict[str, Any]:
    return video.read_clip(clips, draw, clip_format(args, rules), cache)


def encode_clip(clip: dict[str, Any], pipeline: Any, args: VideoFlags) -> dict[str, Tensor]:
    return video.encode_clip(clip, pipeline, args.max_text_seq_length)
