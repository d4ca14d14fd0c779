"""Clips, captions and trajectories for a Wan image-to-video model. The recipe needs the `video` extra."""

from rawloop.video.batches import clip_format, collate, encode_clip, fill_cache, fixed_draw, read_clip, step_draws
from rawloop.video.clips import load_data
from rawloop.video.flags import VideoFlags
from rawloop.video.samples import preview, write_samples
from rawloop.video.wan import generate_clip, load_encoders, load_transformer, predict_velocity, read_rules

__all__ = [
    "VideoFlags",
    "clip_format",
    "collate",
    "encode_clip",
    "fill_cache",
    "fixed_draw",
    "generate_clip",
    "load_data",
    "load_encoders",
    "load_transformer",
    "predict_velocity",
    "preview",
    "read_clip",
    "read_rules",
    "step_draws",
    "write_samples",
]
