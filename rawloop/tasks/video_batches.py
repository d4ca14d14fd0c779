"""From clips to batches of latents and noise: what is drawn at random, decoding, encoding, and the latent cache."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm import tqdm

from rawloop.batches import Batch, step_rows, to_device
from rawloop.data.cache import Rows, cache_dir, short_hash
from rawloop.data.video import read_frames
from rawloop.distributed import rank_and_world
from rawloop.errors import UsageError, is_rank_zero
from rawloop.tasks.clips import frames_available
from rawloop.tasks.trajectories import draw_tracks
from rawloop.tasks.video_flags import VideoFlags
from rawloop.tasks.wan import Rules, encode_text, encode_video, load_encoders, load_part


@dataclass(frozen=True)
class Draw:
    """Everything that is random about one use of a clip."""

    row: int
    frames: int
    stride: int
    level: float  # of noise, in (0, 1], before the shift
    seed: int  # for the noise
    points_seed: int | None = None  # for which points are kept; None for the clip's own fixed choice
    blank_caption: bool = False
    blank_image: bool = False


def step_draws(step: int, clips: Rows, batch_size: int, args: VideoFlags, rules: Rules) -> list[Draw]:
    """Return the draws of `step` for all ranks together. They depend on the seed and the step, and on nothing else."""
    rows = step_rows(step, size=len(clips), batch_size=batch_size, seed=args.seed)
    random, stride = np.random.RandomState([args.seed, step, 1]), args.sample_accelerate_factor
    # One length for the whole step, so that its clips can share forwards however they are cut.
    lengths = range(args.train_frame_num_range[0], args.train_frame_num_range[-1] + 1, rules.frames_per_latent)
    frames = min(int(random.choice(lengths)), *(most_frames(clips, row, args, rules) for row in rows))
    draws = []
    for row, band in zip(rows, random.permutation(len(rows)), strict=True):  # each clip has its own band of levels
        place, faster, blank_caption, blank_image = random.random_sample(4)
        level = 1 - int((band + place) / len(rows) * args.train_sampling_steps) / args.train_sampling_steps
        faster = faster < args.faster_motion_prob and frames_available(clips, row, stride + 1) >= frames
        seed, points_seed = random.randint(2**31, size=2).tolist()
        blanks = bool(blank_caption < args.text_mask_ratio), bool(blank_image < args.noised_image_dropout)
        draws.append(Draw(row, frames, stride + int(faster), level, seed, points_seed, *blanks))
    return draws


def fixed_draw(row: int, args: VideoFlags) -> Draw:
    """Return what evaluation sees of a clip: the same at every step and in every run."""
    return Draw(row, args.train_frame_num_range[0], args.sample_accelerate_factor, level=1.0, seed=row)


def most_frames(clips: Rows, row: int, args: VideoFlags, rules: Rules) -> int:
    available = min(frames_available(clips, row, args.sample_accelerate_factor), args.train_frame_num_range[-1])
    return available - (available - 1) % rules.frames_per_latent


def decode(clips: Rows, draw: Draw, args: VideoFlags) -> dict[str, np.ndarray]:
    """Return the clip's frames as `latents`, the name that they keep, and if wanted its drawn `trajectory`."""
    start, offsets = int(clips["start"][draw.row][0]), range(0, draw.frames * draw.stride, draw.stride)
    wanted = range(start, start + offsets.stop, draw.stride)
    videos = {"latents": read_frames(Path(clips["file"][draw.row]), wanted, args.target_height, args.target_width)}
    if args.use_trajectories:
        own_seed = int(clips["hash"][draw.row][:7], 16)
        random = np.random.RandomState(own_seed if draw.points_seed is None else draw.points_seed)
        tracks = [np.array(track)[offsets] for track in json.loads(clips["tracks"][draw.row] or "[]")]
        kept = [track[:, random.random_sample(track.shape[1]) < args.point_keep_ratio] for track in tracks]
        sizes: dict[str, Any] = {"original": clips["size"][draw.row], "size": (args.target_width, args.target_height)}
        videos["trajectory"] = draw_tracks(kept, draw.frames, dot_radius=args.dot_radius, **sizes)
    return videos


def read_clip(clips: Rows, draw: Draw, args: VideoFlags, rules: Rules, cache: Path | None) -> dict[str, Any]:
    """Return what `encode_clip` needs, without touching the device, so that a thread can do it ahead."""
    caption = "" if draw.blank_caption or args.empty_text_prompt else clips["caption"][draw.row]
    if cache is None:
        return {**decode(clips, draw, args), "text": caption}
    # The VAE is causal, so the latents of fewer frames are the start of those of more.
    count = (draw.frames - 1) // rules.frames_per_latent + 1
    videos = load_file(_clip_file(cache, clips, draw.row, args, rules))
    return {name: video[:, :count] for name, video in videos.items()} | {"text": read_text(caption, args, cache)}


def read_text(caption: str, args: VideoFlags, cache: Path) -> Tensor:
    text = load_file(_text_file(cache, caption))["text"]
    return F.pad(text, (0, 0, 0, args.max_text_seq_length - len(text)))


def encode_clip(clip: dict[str, Any], pipeline: Any, args: VideoFlags) -> dict[str, Tensor]:
    """Encode whatever did not come from the cache."""
    if pipeline is None:
        return clip
    videos = {name: encode_video(pipeline, frames) for name, frames in clip.items() if name != "text"}
    return videos | {"text": encode_text(pipeline, clip["text"], args.max_text_seq_length)}


def collate(clips: Sequence[dict[str, Tensor]], draws: Sequence[Draw], device: torch.device) -> Batch:
    """Stack encoded clips and draw their noise: on the CPU, so that it is the same on any device."""
    batch = {name: torch.stack([clip[name] for clip in clips]) for name in clips[0]}
    for latents, draw in zip(batch["latents"], draws, strict=True):
        if draw.blank_image:
            latents[:, 0] = 0
    noise = [torch.randn(clips[0]["latents"].shape, generator=torch.Generator().manual_seed(d.seed)) for d in draws]
    return to_device(batch | {"noise": torch.stack(noise), "level": torch.tensor([d.level for d in draws])}, device)


def fill_cache(
    splits: Sequence[Rows], args: VideoFlags, rules: Rules, device: torch.device, dtype: torch.dtype
) -> Path:
    """Encode each clip and caption that the cache lacks, and return its folder. The encoders are loaded only then."""
    settings = [args.target_height, args.target_width, args.max_text_seq_length, args.sample_accelerate_factor, dtype]
    settings += [args.use_trajectories, args.point_keep_ratio, args.dot_radius]
    cache = cache_dir() / f"latents-{short_hash([_encoder_version(args), settings])}"

    def latents(clips: Rows, row: int, pipeline: Any) -> dict[str, Tensor]:
        whole = Draw(row, most_frames(clips, row, args, rules), args.sample_accelerate_factor, level=1.0, seed=0)
        return {name: encode_video(pipeline, frames) for name, frames in decode(clips, whole, args).items()}

    def text(caption: str, pipeline: Any) -> dict[str, Tensor]:
        embeddings = encode_text(pipeline, caption, args.max_text_seq_length)
        return {"text": embeddings[: int(embeddings.any(1).nonzero().max()) + 1]}

    jobs: dict[Path, Any] = {_text_file(cache, ""): partial(text, "")}
    for clips in splits:
        jobs |= {_clip_file(cache, clips, row, args, rules): partial(latents, clips, row) for row in range(len(clips))}
        jobs |= {_text_file(cache, caption): partial(text, caption) for caption in clips["caption"]}
    # Each rank starts at its own share and then looks through the rest, so the cache may be shared or not.
    (rank, world), missing, pipeline = rank_and_world(), [path for path in jobs if not path.exists()], None
    start = len(missing) * rank // world
    for path in tqdm(
        missing[start:] + missing[:start], "encoding", leave=False, disable=None if is_rank_zero() else True
    ):
        if not path.exists():
            pipeline = pipeline or load_encoders(args, device, dtype)
            _store(path, jobs[path](pipeline))
    return cache


def _store(path: Path, tensors: dict[str, Tensor]) -> None:
    staging = path.with_name(f".{uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, staging)
        with staging.open("rb") as file:
            os.fsync(file.fileno())
        staging.replace(path)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"Cannot write {path}: {error}. Set RAWLOOP_CACHE to a folder with enough room.") from None


def _clip_file(cache: Path, clips: Rows, row: int, args: VideoFlags, rules: Rules) -> Path:
    key = [clips[name][row] for name in ("hash", "start", "size", "tracks")]
    return cache / f"clip-{short_hash([key, most_frames(clips, row, args, rules)])}.safetensors"


def _text_file(cache: Path, caption: str) -> Path:
    return cache / f"text-{short_hash(caption)}.safetensors"


def _encoder_version(args: VideoFlags) -> Any:
    from diffusers import AutoencoderKLWan

    folder = Path(str(args.model_name_or_path)).expanduser()
    if not folder.exists():
        return args.model_name_or_path, load_part(
            AutoencoderKLWan, args, "vae", "load_config", return_commit_hash=True
        )[1]
    files = sorted(file for part in ("vae", "text_encoder", "tokenizer") for file in (folder / part).glob("*"))
    return [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
