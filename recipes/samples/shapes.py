"""Generated clips of a moving square or disc, and a tiny Wan pipeline whose VAE is fitted to them."""

import csv
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rawloop.data.cache import built_once
from rawloop.data.video import write_mp4
from rawloop.errors import say
from rawloop.tasks.trajectories import draw_tracks

SIDE, FRAMES, HALF, DOT_RADIUS = 32, 5, 6, 48
COLOURS = {"red": (225, 45, 45), "green": (45, 205, 70), "blue": (70, 110, 230), "yellow": (225, 215, 45)}
BACKGROUND = 30
WORDS = ["a", *COLOURS, "square", "disc", "moves"]
CHANNELS, TEXT_WIDTH = 12, 16


def build_sample() -> tuple[str, str, str]:
    """Return the paths of the pipeline, the training table and the held-out table, which are made once."""

    def write(folder: Path) -> None:
        say(f"Fitting its VAE, once, into {folder / 'pipeline'}")
        write_clips(folder / "train.csv", 384, seed=0)
        write_clips(folder / "valid.csv", 16, seed=1)
        write_pipeline(folder / "pipeline", fit_steps=500)

    say("No --base_model_path: using generated clips of moving shapes, and a tiny Wan model.")
    folder = built_once("shapes-1", write)
    return str(folder / "pipeline"), str(folder / "train.csv"), str(folder / "valid.csv")


def moving_shape(random: np.random.RandomState, count: int = FRAMES) -> tuple[np.ndarray, np.ndarray, str]:
    """Return the frames, the track of the shape's centre, and a caption. Only the track tells where it goes."""
    colour, shape = random.choice(list(COLOURS)), random.choice(["square", "disc"])
    track = np.linspace(*random.uniform(HALF, SIDE - HALF, (2, 2)), count)
    x, y = np.moveaxis(np.abs(np.indices((SIDE, SIDE))[::-1].transpose(1, 2, 0) - track[:, None, None]), -1, 0)
    inside = (HALF - (np.maximum(x, y) if shape == "square" else np.hypot(x, y))).clip(0, 1)[..., None]
    frames = inside * np.array(COLOURS[colour]) + (1 - inside) * BACKGROUND
    return frames.astype(np.uint8), track[:, None].round(1), f"a {colour} {shape} moves"


def write_clips(table: Path, count: int, *, seed: int, frames: int = FRAMES) -> None:
    random = np.random.RandomState(seed)
    rows = [["video_path", "caption", "Track_Traj"]]
    for index in range(count):
        video, track, caption = moving_shape(random, frames)
        rows.append([f"{table.stem}/{index}.mp4", caption, json.dumps([[track.tolist()]])])
        write_mp4(table.parent / rows[-1][0], video)
    with table.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def write_pipeline(folder: Path, *, fit_steps: int = 0, width: int = 128, layers: int = 2) -> None:
    """Save a whole pipeline in the layout of Wan2.2-TI2V. All but the VAE stays random."""
    import diffusers
    import transformers

    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    torch.manual_seed(0)
    pieces = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁", -5.0), *(("▁" + word, -2.0) for word in WORDS)]
    text_shape: dict[str, Any] = {"d_model": TEXT_WIDTH, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    vae = diffusers.AutoencoderKLWan(
        base_dim=16,
        z_dim=CHANNELS,
        dim_mult=[1, 2, 2],
        num_res_blocks=1,
        temperal_downsample=[True, True],
        is_residual=True,
        patch_size=2,
        in_channels=12,
        out_channels=12,
    )
    _fit(vae, fit_steps)
    diffusers.WanImageToVideoPipeline(
        tokenizer=transformers.T5Tokenizer(vocab=pieces, extra_ids=0),
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(vocab_size=len(pieces), **text_shape)),
        vae=vae,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
        transformer=diffusers.WanTransformer3DModel(
            num_attention_heads=2,
            attention_head_dim=width // 2,
            in_channels=CHANNELS,
            out_channels=CHANNELS,
            text_dim=TEXT_WIDTH,
            freq_dim=32,
            ffn_dim=2 * width,
            num_layers=layers,
        ),
        expand_timesteps=True,
    ).save_pretrained(folder)


def _fit(vae: Any, steps: int) -> None:
    """Teach the VAE to reproduce shapes and drawn tracks, then record its latents' mean and spread."""
    random = np.random.RandomState(2)

    def videos(count: int) -> torch.Tensor:
        clips = [moving_shape(random) for _ in range(count)]
        sizes: dict[str, Any] = {"original": (SIDE, SIDE), "size": (SIDE, SIDE), "dot_radius": DOT_RADIUS}
        frames = [clip[0] for clip in clips[1:]] + [draw_tracks([clips[0][1]], FRAMES, **sizes)]
        return torch.from_numpy(np.stack(frames)).permute(0, 4, 1, 2, 3).float() / 127.5 - 1

    optimizer = torch.optim.AdamW(vae.parameters(), betas=(0.9, 0.95), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 4e-3 * min((step + 1) / 20, 2 * (1 - step / steps), 1)
        video = videos(4)
        latents = vae.encode(video).latent_dist.mode()
        # With noise on its latents, the decoder forgives a young transformer's errors.
        decoded = vae.decode(latents + 0.2 * latents.std() * torch.randn_like(latents)).sample
        (decoded - video).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        latents = vae.encode(videos(32)[:-1]).latent_dist.mode().transpose(0, 1).flatten(1)
    vae.register_to_config(latents_mean=latents.mean(1).tolist(), latents_std=latents.std(1).tolist())
