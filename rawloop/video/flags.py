"""The video recipe's settings, including those of a FrameINO stage-1 config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from rawloop.errors import UsageError, import_extra
from rawloop.run.flags import ModelFlags, OptimizerFlags, PrecisionFlags, RunFlags, SourceFlags, UsualRate
from rawloop.run.settings import flag

SCHEDULER_KEYS = ("shift", "num_train_timesteps", "use_dynamic_shifting")
DYNAMIC_SHIFT_KEYS = ("base_shift", "max_shift", "base_image_seq_len", "max_image_seq_len")
KEYS_WITHOUT_EFFECT = (
    *("abnormal_norm_clip_start", "initial_grad_norm_ratio", "lr_num_cycles", "lr_power", "prodigy_beta3"),
    *("prodigy_decouple", "prodigy_safeguard_warmup", "prodigy_use_bias_correction", "enable_slicing", "enable_tiling"),
    *("cache_dir", "variant", "tracker_name", "train_id_relative_path", "validation_id_relative_path"),
)


@dataclass
class VideoFlags(PrecisionFlags, OptimizerFlags, RunFlags, SourceFlags, ModelFlags):
    """The flags of the video recipe."""

    WITHOUT_EFFECT: ClassVar[tuple[str, ...]] = KEYS_WITHOUT_EFFECT
    DEFAULT_IF_EMPTY: ClassVar[tuple[str, ...]] = ("seed",)

    pretrained_transformer_path: str | None = flag(None, "A transformer to use instead of the model's.", fixed=True)
    video_folder: str | None = flag(None, "Where the table's paths start. By default beside the table.")
    eval_video_folder: str | None = flag(None, "The same for evaluation. By default video_folder.")
    target_height: int = flag(704, "Clips are resized to this height.", fixed=True, low=1)
    target_width: int = flag(1280, "And to this width.", fixed=True, low=1)
    train_frame_num_range: tuple[int, ...] = flag((81, 81), "The fewest and the most frames in a step.", fixed=True)
    sample_accelerate_factor: int = flag(2, "Take every so many frames.", fixed=True, low=1)
    faster_motion_prob: float = flag(0.0, "Chance of a stride of one more.", fixed=True, low=0, high=1)
    max_text_seq_length: int = flag(512, "Captions are cut or padded to this many tokens.", fixed=True, low=2)
    text_mask_ratio: float = flag(0.0, "Chance that a caption is blanked.", fixed=True, low=0, high=1)
    empty_text_prompt: bool = flag(False, "Blank every caption, in evaluation too.", fixed=True)
    noised_image_dropout: float = flag(0.0, "Chance that the first frame is zeroed.", fixed=True, low=0, high=1)
    use_trajectories: bool | None = flag(None, "By default, if the table has Track_Traj.", fixed=True)
    point_keep_ratio: float = flag(0.4, "Chance that a tracked point is drawn.", fixed=True, low=0, high=1)
    dot_radius: float = flag(7.0, "Half a point's side, in a frame 384 pixels high.", fixed=True, low=0)
    train_sampling_steps: int = flag(1000, "The number of noise levels to draw from.", fixed=True, low=1)
    noise_scheduler_kwargs: dict[str, Any] | None = flag(None, "{shift: 5} overrules the model's own.", fixed=True)
    cache_latents: bool = flag(False, "Encode clips and captions once, and free the encoders.", fixed=True)
    dataloader_num_workers: int = flag(0, "Threads that decode the coming steps.", low=0)
    preview: bool = flag(False, "Print a few clips as the model will see them, then exit.")

    first_iter_validation: bool = flag(True, "Evaluate before the first step too.")
    num_samples: int = flag(2, "Held-out clips to generate at each evaluation; 0 for none.", low=0)
    num_inference_steps: int = flag(38, "Steps for each.", low=1)
    guidance_scale: float = flag(5.0, "Guidance away from the empty caption; 1 for none.", low=1)

    per_device_train_batch_size: int = flag(1, "The most clips in one forward.", low=1)
    per_device_eval_batch_size: int = flag(1, "Clips in one evaluation batch.", low=1)
    learning_rate: float = flag(UsualRate(3e-5), "The peak rate. With LoRA, by default 3e-4.", fixed=True, low=0)
    scale_lr: bool = flag(False, "Multiply it by the clips in a step.", fixed=True)
    seed: int = flag(42, "Fixes the order of clips and the noise.", fixed=True, low=0, high=2**32 - 1)
    use_8bit_adam: bool = flag(False, "The same as --optim adamw_8bit. Also spelt --use_8BitAdam.")
    debug: bool = flag(False, "Decode in the main thread.")
    logging_name: str = flag("tensorboard", "The TensorBoard folder in output_dir.")
    output_folder: str | None = flag(None, "Without output_dir, the run goes to output_folder/run_name.")
    download_folder_path: str | None = flag(None, "Where the four paths below start.")
    train_csv_relative_path: str | None = flag(None, "Instead of data_path.")
    train_video_relative_path: str | None = flag(None, "Instead of video_folder.")
    validation_csv_relative_path: str | None = flag(None, "Instead of eval_data_path.")
    validation_video_relative_path: str | None = flag(None, "Instead of eval_video_folder.")

    def __post_init__(self) -> None:
        for package in ("diffusers", "av", "PIL", "ftfy", "accelerate"):
            import_extra(package, "This recipe", install="diffusers av pillow ftfy accelerate")
        self._resolve_paths()
        self.optim = "adamw_8bit" if self.use_8bit_adam else self.optim
        self.dataloader_num_workers = 0 if self.debug else self.dataloader_num_workers
        super().__post_init__()
        if bool(self.model_name_or_path) != bool(self.data_path or (self.eval_data_path and not self.do_train)):
            raise UsageError("--base_model_path and --data_path go together. Give both, or neither for the sample.")
        counts = self.train_frame_num_range
        if len(counts) not in (1, 2) or counts[0] > counts[-1]:
            raise UsageError("--train_frame_num_range takes one count of frames, or the fewest and the most.")
        if self.cache_latents and self.faster_motion_prob:
            raise UsageError("--cache_latents keeps one stride for each clip, so --faster_motion_prob must be 0.")
        if Path(self.logging_name).name != self.logging_name or self.logging_name in ("", "..", "model"):
            raise UsageError("--logging_name must be a plain name for a folder in output_dir.")
        scheduler = self.noise_scheduler_kwargs or {}
        if unknown := set(scheduler) - {*SCHEDULER_KEYS, *DYNAMIC_SHIFT_KEYS}:
            raise UsageError(f"--noise_scheduler_kwargs: unknown key {min(map(str, unknown))}.")
        if scheduler.get("use_dynamic_shifting"):
            raise UsageError("--noise_scheduler_kwargs: use_dynamic_shifting is not supported. Give a shift.")
        for key in ("shift", "num_train_timesteps"):
            if scheduler.get(key) is not None and not (type(scheduler[key]) in (int, float) and scheduler[key] > 0):
                raise UsageError(f"--noise_scheduler_kwargs: {key} must be a positive number.")

    def starting_weights(self) -> str | None:
        return self.pretrained_transformer_path or self.model_name_or_path

    def _resolve_paths(self) -> None:
        """Fold FrameINO's ways of naming a place into the usual flags, which win if they are given too."""

        def resolved(usual: str | None, relative: str | None) -> str | None:
            return str(Path(self.download_folder_path or "", relative)) if relative and not usual else usual

        self.data_path = resolved(self.data_path, self.train_csv_relative_path)
        self.video_folder = resolved(self.video_folder, self.train_video_relative_path)
        self.eval_data_path = resolved(self.eval_data_path, self.validation_csv_relative_path)
        self.eval_video_folder = resolved(self.eval_video_folder, self.validation_video_relative_path)
        if self.output_folder and not self.output_dir:
            self.output_dir = str(Path(self.output_folder, self.run_name or ""))
        self.train_csv_relative_path = self.train_video_relative_path = None
        self.validation_csv_relative_path = self.validation_video_relative_path = None
        self.download_folder_path = self.output_folder = None
