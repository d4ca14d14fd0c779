"""A Wan image-to-video pipeline: its rules, its parts, and running its transformer."""

import importlib
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rawloop.batches import Batch
from rawloop.errors import UsageError
from rawloop.models.adapter_folders import adapter_at, base_of, load_own_tensors, merge_into
from rawloop.models.loading import WITHOUT_HUB_KERNELS, load_or_blame
from rawloop.packing import to_device
from rawloop.run.lora_flags import trains_adapters
from rawloop.video.flags import VideoFlags


@dataclass(frozen=True)
class Rules:
    """What the model's own configs say."""

    frames_per_latent: int
    channels: int
    shift: float
    timesteps: int


def quiet_libraries() -> None:
    """Importing the pipeline warns about parts that it never uses here."""
    # Under autocast on a CPU, torch notes that Wan's norms, whose weights stay fp32, take a slower kernel.
    warnings.filterwarnings("ignore", "Mismatch dtype between input and weight")
    for library in map(importlib.import_module, ("diffusers", "transformers")):
        library.utils.logging.disable_progress_bar()
        library.utils.logging.set_verbosity_error()


def load_part(
    kind: Any, args: VideoFlags, subfolder: str | None, method: str = "from_pretrained", **options: Any
) -> Any:
    """Load one part of the pipeline, or with `method="load_config"` its config, and blame the flag if that fails."""
    quiet_libraries()
    name, flag, revision = str(args.model_name_or_path), "base_model_path", args.revision
    if subfolder == "transformer" and args.pretrained_transformer_path:
        name, flag, revision = args.pretrained_transformer_path, "pretrained_transformer_path", None
        if adapter := adapter_at(name):
            name, revision = base_of(adapter)
        subfolder = "transformer" if Path(name, "transformer").expanduser().is_dir() else None
        subfolder = "transformer" if adapter and not Path(name).exists() else subfolder
    return load_or_blame(partial(getattr(kind, method), subfolder=subfolder, revision=revision, **options), name, flag)


def read_rules(args: VideoFlags) -> Rules:
    """Return the model's rules, and refuse frame counts and sizes that break them. No weights are loaded."""
    from diffusers import AutoencoderKLWan, WanTransformer3DModel
    from diffusers import FlowMatchEulerDiscreteScheduler as AnyScheduler

    vae = load_part(AutoencoderKLWan, args, "vae", "load_config")
    transformer = load_part(WanTransformer3DModel, args, "transformer", "load_config")
    scheduler = load_part(AnyScheduler, args, "scheduler", "load_config")
    channels = vae.get("z_dim")
    is_wan = transformer.get("_class_name") == "WanTransformer3DModel" and channels
    if not is_wan or transformer["in_channels"] not in (channels, 2 * channels):
        raise UsageError("--base_model_path must be a Wan model whose first frame is a clean latent, as Wan2.2-TI2V's.")

    in_time, in_space = vae.get("scale_factor_temporal") or 4, vae.get("scale_factor_spatial") or 8
    for count in args.train_frame_num_range:
        if count <= 1 or count % in_time != 1:
            nearby = range(max(1, count // in_time - 1), count // in_time + 4)
            valid = ", ".join(str(in_time * latents + 1) for latents in nearby)
            raise UsageError(f"--train_frame_num_range: this VAE takes {in_time}N+1 frames, not {count}: {valid}, ...")
    sizes = {"target_height": args.target_height, "target_width": args.target_width}
    for (name, size), patch in zip(sizes.items(), transformer["patch_size"][1:], strict=True):
        unit = in_space * patch
        if size % unit:
            raise UsageError(
                f"--{name} must be a multiple of {unit}, such as {max(size // unit, 1) * unit}, not {size}."
            )
        if size // unit > transformer["rope_max_seq_len"]:
            raise UsageError(f"--{name}: this model has positions for {transformer['rope_max_seq_len'] * unit} pixels.")
    scheduler |= {"shift": scheduler.get("flow_shift", scheduler.get("shift", 1.0))}
    scheduler |= {key: value for key, value in (args.noise_scheduler_kwargs or {}).items() if value is not None}
    return Rules(in_time, channels, scheduler["shift"], scheduler["num_train_timesteps"])


def load_transformer(args: VideoFlags, rules: Rules) -> Any:
    """Return the pipeline's transformer in fp32. For trajectories it gains input channels that start with no effect."""
    from diffusers import WanTransformer3DModel

    model = load_part(WanTransformer3DModel, args, "transformer", torch_dtype=torch.float32, use_safetensors=True)
    wide = model.config.in_channels == 2 * rules.channels
    if wide and not args.use_trajectories:
        raise UsageError("This transformer reads trajectories, so the table needs Track_Traj.")
    if args.use_trajectories and not wide:
        layer = model.patch_embedding
        layer.weight = nn.Parameter(torch.cat([layer.weight.data, torch.zeros_like(layer.weight)], dim=1))
        layer.in_channels *= 2
        model.register_to_config(in_channels=layer.in_channels)
        model.widened_tensors = ["patch_embedding.weight"]  # LoRA trains these whole: there is nothing to adapt yet
    if adapter := adapter_at(args.pretrained_transformer_path):
        load_own_tensors(model, adapter["folder"])
        if not trains_adapters(args):
            return merge_into(model, adapter["folder"])
    return model


def load_encoders(args: VideoFlags, device: torch.device, dtype: torch.dtype, *, text: bool = True) -> Any:
    """Return the stock pipeline without its transformer, frozen; and without `text`, with just the VAE."""
    import diffusers
    from transformers import AutoTokenizer, UMT5EncoderModel

    config = load_part(diffusers.FlowMatchEulerDiscreteScheduler, args, "scheduler", "load_config")
    vae = load_part(diffusers.AutoencoderKLWan, args, "vae", torch_dtype=torch.float32, use_safetensors=True)
    text_dtype = torch.float32 if dtype == torch.float16 else dtype  # T5 overflows in fp16
    options: dict[str, Any] = {"dtype": text_dtype, **WITHOUT_HUB_KERNELS}
    text_encoder = load_part(UMT5EncoderModel, args, "text_encoder", **options) if text else None
    pipeline: Any = diffusers.WanImageToVideoPipeline(
        tokenizer=load_part(AutoTokenizer, args, "tokenizer") if text else None,
        text_encoder=text_encoder and text_encoder.requires_grad_(False).to(device),
        vae=vae.requires_grad_(False).to(device),
        scheduler=getattr(diffusers, config["_class_name"]).from_config(config),
        expand_timesteps=True,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@torch.no_grad()
def encode_video(pipeline: Any, frames: np.ndarray) -> Tensor:
    """Return the `(channels, latent frames, height, width)` latents, scaled as the pipeline scales them."""
    vae = pipeline.vae
    scaling = {name: torch.tensor(vae.config[name]) for name in ("latents_mean", "latents_std")}
    video, mean, std = to_device({"video": torch.from_numpy(frames), **scaling}, vae.device).values()
    video = video.permute(3, 0, 1, 2)[None].float() / 255 * 2 - 1
    return (vae.encode(video).latent_dist.mode()[0] - mean.view(-1, 1, 1, 1)) * (1 / std.view(-1, 1, 1, 1))


@torch.no_grad()
def encode_text(pipeline: Any, caption: str, length: int) -> Tensor:
    """Return `(length, width)` embeddings. The pipeline itself cleans the text, masks it and zeroes the padding."""
    options = {"do_classifier_free_guidance": False, "max_sequence_length": length, "device": pipeline.vae.device}
    return pipeline.encode_prompt(caption, **options)[0][0].float()


def predict_velocity(model: Any, noisy: Tensor, sigmas: Tensor, batch: Batch, timesteps: int) -> Tensor:
    """Run the transformer on latents whose frames have these `sigmas`, with the batch's text and any trajectory."""
    _, patch_height, patch_width = model.config.patch_size
    by_token = timesteps * sigmas.expand_as(noisy)[:, 0, :, ::patch_height, ::patch_width].flatten(1)
    inputs = torch.cat([noisy, batch["trajectory"]], dim=1) if "trajectory" in batch else noisy
    return model(hidden_states=inputs, timestep=by_token, encoder_hidden_states=batch["text"]).sample.float()


def generate_clip(
    model: Any, pipeline: Any, first_frame: np.ndarray, trajectory: Tensor | None, **options: Any
) -> np.ndarray:
    """Return the frames that the stock pipeline samples with this transformer. Under FSDP every rank must call it."""
    from PIL import Image

    def join(module: nn.Module, inputs: Any, kwargs: dict[str, Any]) -> Any:
        extra = [] if trajectory is None else [trajectory[None]]
        return inputs, kwargs | {"hidden_states": torch.cat([kwargs["hidden_states"], *extra], dim=1)}

    height, width = first_frame.shape[:2]
    pipeline.transformer = model
    with model.register_forward_pre_hook(join, with_kwargs=True):
        video = pipeline(Image.fromarray(first_frame), height=height, width=width, output_type="pt", **options)
    pipeline.transformer = None
    return (video.frames[0].permute(0, 2, 3, 1).float() * 255).round().byte().cpu().numpy()
