"""Generated clips of a moving square or disc, and a tiny Wan pipeline whose VAE is fitted to them."""

import csv
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rawloop.data.cache import built_once
from rawloop.errors import say
from rawloop.video.files import write_mp4
from rawloop.video.wan import quiet_libraries

SIDE, FRAMES, HALF = 32, 5, 6
COLOURS = {"red": (225, 45, 45), "green": (45, 205, 70), "blue": (70, 110, 230), "yellow": (225, 215, 45)}
BACKGROUND = 30
WORDS = ["a", *COLOURS, "square", "disc", "moves"]
CHANNELS, TEXT_WIDTH = 12, 16


def build_sample() -> tuple[str, str, str]:
    """Return the paths of the pipeline, the training table and the held-out table, which are made once."""

    def write(folder: Path) -> None:
        say(f"Fitting its VAE, once, into {folder / 'pipeline'}")
        write_clips(folder / "train.csv", 256, seed=0)
        write_clips(folder / "valid.csv", 16, seed=1)
        write_pipeline(folder / "pipeline", fit_steps=300)

    say("No --base_model_path: using generated clips of moving shapes, and a tiny Wan model.")
    folder = built_once("shapes-1", write)
    return str(folder / "pipeline"), str(folder / "train.csv"), str(folder / "valid.csv")


def moving_shape(random: np.random.RandomState, count: int = FRAMES) -> tuple[np.ndarray, np.ndarray, str]:
    """Return the frames, the track of the shape's centre, and a caption. Only the track tells where it goes."""
    colour, shape = random.choice(list(COLOURS)), random.choice(["square", "disc"])
    start, end = random.uniform(HALF, SIDE - HALF, (2, 2))
    track = np.linspace(start, end, count)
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


def write_pipeline(folder: Path, *, fit_steps: int = 0, width: int = 96, patch: int = 1) -> None:
    """Save a whole pipeline in the layout of Wan2.2-TI2V. All but the VAE stays random."""
    import diffusers
    import transformers

    quiet_libraries()
    torch.manual_seed(0)
    pieces = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁", -5.0), *(("▁" + word, -2.0) for word in WORDS)]
    text_shape: dict[str, Any] = {"d_model": TEXT_WIDTH, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    vae = diffusers.AutoencoderKLWan(
        base_dim=16,
        z_dim=CHANNELS,
        dim_mult=[1, 1, 1],
        num_res_blocks=1,
        temperal_downsample=[True, True],
        is_residual=True,
        patch_size=None if patch == 1 else patch,
        in_channels=3 * patch**2,
        out_channels=3 * patch**2,
        scale_factor_spatial=4 * patch,
    )
    _fit(vae, fit_steps)
    pipeline: Any = diffusers.WanImageToVideoPipeline(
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
            num_layers=2,
        ),
        expand_timesteps=True,
    )
    pipeline.save_pretrained(folder)


def _fit(vae: Any, steps: int) -> None:
    """Teach the VAE to reproduce the shapes, then record its latents' mean and spread."""
    random = np.random.RandomState(2)

    def video(side: int) -> torch.Tensor:
        frames, track, _ = moving_shape(random)
        x, y = (track[FRAMES // 2, 0] - side / 2 + random.uniform(-HALF, HALF, 2)).clip(0, SIDE - side).astype(int)
        return torch.from_numpy(frames[:, y : y + side, x : x + side]).permute(3, 0, 1, 2) / 127.5 - 1

    _start_from_thumbnails(vae)
    optimizer = torch.optim.AdamW(vae.parameters(), betas=(0.9, 0.95), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 4e-3 * min((step + 1) / 10, 2 * (1 - step / steps), 1)
        crops = torch.stack([video(SIDE // 2) for _ in range(4)])
        (vae.decode(vae.encode(crops).latent_dist.mode()).sample - crops).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        latents = (
            vae.encode(torch.stack([video(SIDE) for _ in range(16)])).latent_dist.mode().transpose(0, 1).flatten(1)
        )
    vae.register_to_config(latents_mean=latents.mean(1).tolist(), latents_std=latents.std(1).tolist())


@torch.no_grad()
def _start_from_thumbnails(vae: Any) -> None:
    """Leave only the pooling shortcuts and some mixing of colours at work. From random weights it learns a blur."""
    for name, layer in vae.named_modules():
        if not isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d) or layer.bias is None:
            continue
        if name.endswith(("conv_in", "conv_out", "quant_conv")):
            middle, last = layer.weight.shape[-1] // 2, name == "decoder.conv_out"
            mixing = torch.nn.init.orthogonal_(torch.empty(layer.weight.shape[:2]), gain=0.3 if last else 1)
            layer.weight.zero_()[:, :, -1, middle, middle] = mixing
            layer.bias.normal_(-0.5 * last, 0.5 * name.endswith("conv_in"))
        elif "sampler.resample" in name:
            layer.weight.mul_(0.1)
            layer.bias.zero_()
        elif name.endswith(("conv2", "proj")):
            layer.weight.zero_()
            layer.bias.zero_()
    for name, weight in vae.named_parameters():
        weight.requires_grad_(".resnets." not in name and ".attentions." not in name)
