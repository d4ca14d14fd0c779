"""From clips to batches of latents and noise: what is drawn at random, decoding, encoding, and the latent cache."""

import json
import os
import zlib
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
from safetensors.torch import load_file, save, save_file
from torch import Tensor

from rawloop.batches import Batch, step_rows
from rawloop.data.cache import Rows, cache_dir, short_hash
from rawloop.data.progress import progress
from rawloop.distributed import rank_and_world
from rawloop.errors import UsageError, is_rank_zero, say
from rawloop.folders import flush
from rawloop.models.loading import load_or_blame
from rawloop.packing import to_device
from rawloop.video.clips import frames_available
from rawloop.video.files import read_frames
from rawloop.video.flags import VideoFlags
from rawloop.video.trajectories import draw_tracks
from rawloop.video.wan import Rules, encode_text, encode_video, load_encoders

CHECKSUM = "crc32"  # the tensor in each cached file that vouches for the others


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


@dataclass(frozen=True)
class ClipFormat:
    """How a clip and its caption are turned into the model's inputs."""

    height: int
    width: int
    fewest_frames: int
    most_frames: int
    stride: int  # every so many frames are taken
    frames_per_latent: int
    text_length: int
    blank_captions: bool
    trajectories: bool
    point_keep_ratio: float
    dot_radius: float


def clip_format(args: VideoFlags, rules: Rules) -> ClipFormat:
    """Return the size and sampling rules of a clip. Call it after `load_data`, which decides on trajectories."""
    return ClipFormat(
        height=args.target_height,
        width=args.target_width,
        fewest_frames=args.train_frame_num_range[0],
        most_frames=args.train_frame_num_range[-1],
        stride=args.sample_accelerate_factor,
        frames_per_latent=rules.frames_per_latent,
        text_length=args.max_text_seq_length,
        blank_captions=args.empty_text_prompt,
        trajectories=bool(args.use_trajectories),
        point_keep_ratio=args.point_keep_ratio,
        dot_radius=args.dot_radius,
    )


def step_draws(
    step: int,
    clips: Rows,
    form: ClipFormat,
    *,
    batch_size: int,
    seed: int,
    levels: int,
    faster_chance: float,
    blank_caption_chance: float,
    blank_image_chance: float,
) -> list[Draw]:
    """Return the draws of `step` for all ranks together. They depend on the seed and the step, and on nothing else."""
    rows = step_rows(step, size=len(clips), batch_size=batch_size, seed=seed)
    random, stride = np.random.RandomState([seed, step, 1]), form.stride
    # One length for the whole step, so that its clips can share forwards however they are cut.
    lengths = range(form.fewest_frames, form.most_frames + 1, form.frames_per_latent)
    frames = min(int(random.choice(lengths)), *(most_frames(clips, row, form) for row in rows))
    draws = []
    for row, band in zip(rows, random.permutation(len(rows)), strict=True):  # each clip has its own band of levels
        place, faster, blank_caption, blank_image = random.random_sample(4)
        level = 1 - int((band + place) / len(rows) * levels) / levels
        faster = faster < faster_chance and frames_available(clips, row, stride + 1) >= frames
        noise_seed, points_seed = random.randint(2**31, size=2).tolist()
        blanks = bool(blank_caption < blank_caption_chance), bool(blank_image < blank_image_chance)
        draws.append(Draw(row, frames, stride + int(faster), level, noise_seed, points_seed, *blanks))
    return draws


def fixed_draw(row: int, frames: int, stride: int) -> Draw:
    """Return what evaluation sees of a clip: the same at every step and in every run."""
    return Draw(row, frames, stride, level=1.0, seed=row)


def most_frames(clips: Rows, row: int, form: ClipFormat) -> int:
    available = min(frames_available(clips, row, form.stride), form.most_frames)
    return available - (available - 1) % form.frames_per_latent


def decode(clips: Rows, draw: Draw, form: ClipFormat) -> dict[str, np.ndarray]:
    """Return the clip's frames as `latents`, the name that they keep, and if wanted its drawn `trajectory`."""
    start, offsets = int(clips["start"][draw.row][0]), range(0, draw.frames * draw.stride, draw.stride)
    wanted = range(start, start + offsets.stop, draw.stride)
    videos = {"latents": read_frames(Path(clips["file"][draw.row]), wanted, form.height, form.width)}
    if form.trajectories:
        own_seed = int(clips["hash"][draw.row][:7], 16)
        random = np.random.RandomState(own_seed if draw.points_seed is None else draw.points_seed)
        tracks = [np.array(track)[offsets] for track in json.loads(clips["tracks"][draw.row] or "[]")]
        kept = [track[:, random.random_sample(track.shape[1]) < form.point_keep_ratio] for track in tracks]
        sizes: dict[str, Any] = {"original": clips["size"][draw.row], "size": (form.width, form.height)}
        videos["trajectory"] = draw_tracks(kept, draw.frames, dot_radius=form.dot_radius, **sizes)
    return videos


def read_clip(clips: Rows, draw: Draw, form: ClipFormat, cache: Path | None) -> dict[str, Any]:
    """Return what `encode_clip` needs, without touching the device, so that a thread can do it ahead."""
    caption = "" if draw.blank_caption or form.blank_captions else clips["caption"][draw.row]
    if cache is None:
        return {**decode(clips, draw, form), "text": caption}
    # The VAE is causal, so the latents of fewer frames are the start of those of more.
    count = (draw.frames - 1) // form.frames_per_latent + 1
    videos = load_file(_clip_file(cache, clips, draw.row, form))
    latents = {name: video[:, :count] for name, video in videos.items() if name != CHECKSUM}
    return latents | {"text": read_text(caption, form.text_length, cache)}


def read_text(caption: str, length: int, cache: Path) -> Tensor:
    text = load_file(_text_file(cache, caption))["text"]
    return F.pad(text, (0, 0, 0, length - len(text)))


def encode_clip(clip: dict[str, Any], pipeline: Any, text_length: int) -> dict[str, Tensor]:
    """Encode whatever did not come from the cache."""
    if pipeline is None:
        return clip
    videos = {name: encode_video(pipeline, frames) for name, frames in clip.items() if name != "text"}
    return videos | {"text": encode_text(pipeline, clip["text"], text_length)}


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
    encoders = _encoder_version(str(args.model_name_or_path), args.revision)
    cache, form = cache_dir() / f"latents-{short_hash([encoders, settings])}", clip_format(args, rules)

    def latents(clips: Rows, row: int, pipeline: Any) -> dict[str, Tensor]:
        whole = Draw(row, most_frames(clips, row, form), form.stride, level=1.0, seed=0)
        return {name: encode_video(pipeline, frames) for name, frames in decode(clips, whole, form).items()}

    def text(caption: str, pipeline: Any) -> dict[str, Tensor]:
        embeddings = encode_text(pipeline, caption, args.max_text_seq_length)
        return {"text": embeddings[: int(embeddings.any(1).nonzero().max()) + 1]}

    jobs: dict[Path, Any] = {_text_file(cache, ""): partial(text, "")}
    for clips in splits:
        jobs |= {_clip_file(cache, clips, row, form): partial(latents, clips, row) for row in range(len(clips))}
        jobs |= {_text_file(cache, caption): partial(text, caption) for caption in clips["caption"]}
    local_rank, local_world = (int(os.environ.get(*pair)) for pair in (("LOCAL_RANK", 0), ("LOCAL_WORLD_SIZE", 1)))
    for path in list(jobs)[local_rank::local_world]:
        if path.exists() and not _is_whole(path):
            say(f"{path} in the data cache is damaged, so it is encoded again.")
            path.unlink(missing_ok=True)
    (rank, world), missing, pipeline = rank_and_world(), [path for path in jobs if not path.exists()], None
    # Each rank starts at its own share and then looks through the rest, so the cache may be shared or not.
    start = len(missing) * rank // world
    in_turn = missing[start:] + missing[:start]
    for path in progress(in_turn, "encoding", total=len(in_turn), unit="files") if is_rank_zero() else in_turn:
        if not path.exists():
            pipeline = pipeline or load_encoders(args, device, dtype)
            _store(path, jobs[path](pipeline))
    return cache


def _store(path: Path, tensors: dict[str, Tensor]) -> None:
    staging = path.with_name(f".{uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        save_file(tensors | {CHECKSUM: _checksum(tensors)}, staging)
        flush(staging)
        staging.replace(path)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"Cannot write {path}: {error}. Set RAWLOOP_CACHE to a folder with enough room.") from None


def _checksum(tensors: dict[str, Tensor]) -> Tensor:
    return torch.tensor(zlib.crc32(save(tensors)))


def _is_whole(path: Path) -> bool:
    try:
        tensors = load_file(path)
        return torch.equal(tensors.pop(CHECKSUM), _checksum(tensors))
    except (OSError, SafetensorError, KeyError, RuntimeError):
        return False


def _clip_file(cache: Path, clips: Rows, row: int, form: ClipFormat) -> Path:
    key = [clips[name][row] for name in ("hash", "start", "size", "tracks")]
    return cache / f"clip-{short_hash([key, most_frames(clips, row, form)])}.safetensors"


def _text_file(cache: Path, caption: str) -> Path:
    return cache / f"text-{short_hash(caption)}.safetensors"


def _encoder_version(name: str, revision: str | None) -> Any:
    from diffusers import AutoencoderKLWan

    folder = Path(name).expanduser()
    if not folder.exists():
        load = partial(AutoencoderKLWan.load_config, subfolder="vae", revision=revision, return_commit_hash=True)
        return name, load_or_blame(load, name, "base_model_path")[1]
    files = sorted(file for part in ("vae", "text_encoder", "tokenizer") for file in (folder / part).glob("*"))
    return [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
