"""The video recipe, against the stock pipeline and a plain loop."""

import csv
import json
import shutil

import diffusers
import numpy as np
import pytest
import torch
from edits import edited, prelude
from launch import VIDEO, assert_same_run, logged, read_jsonl, refused, train, weights
from PIL import Image
from recipe_cases import video_flags

from rawloop import UsageError
from rawloop.data.cache import cache_dir
from rawloop.recipes.video_diffusion import Loss, parse_args
from rawloop.video import batches, clip_format, clips, wan
from rawloop.video.files import read_frames, write_mp4
from rawloop.video.trajectories import draw_tracks, object_colour

CPU = torch.device("cpu")


@pytest.fixture
def base(video_folder):
    return video_folder


@pytest.fixture
def flags(base, tmp_path):
    return video_flags(base, tmp_path)


def settings(flags):
    return parse_args([f"--{name}={value}" for name, value in flags.items() if value is not None])


def write_table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def inputs_of(model):
    calls = []
    model.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True)
    return calls


@pytest.mark.parametrize("cached", [False, True])
def test_the_transformer_gets_the_same_inputs_as_in_the_stock_pipeline(cached, flags, base):
    args = settings(flags | {"use_trajectories": False, "cache_latents": cached})
    rules, (data, _) = wan.read_rules(args), clips.load_data(args)
    cache = batches.fill_cache([data], args, rules, CPU, torch.float32) if cached else None
    encoders = None if cached else wan.load_encoders(args, CPU, torch.float32)
    draw = batches.Draw(row=2, frames=5, stride=2, level=1.0, seed=7)
    clip = batches.encode_clip(batches.read_clip(data, draw, clip_format(args, rules), cache), encoders, 8)
    batch, model = batches.collate([clip], [draw], CPU), wan.load_transformer(args, rules)
    in_training = inputs_of(model)
    Loss(model, rules.shift, rules.timesteps)(batch)

    pipeline = diffusers.WanImageToVideoPipeline.from_pretrained(base / "pipeline")
    in_sampling = inputs_of(pipeline.transformer)
    image = Image.fromarray(read_frames(base / "train/2.mp4", range(1), 32, 48)[0])
    options = {"height": 32, "width": 48, "num_frames": 5, "num_inference_steps": 1, "max_sequence_length": 8}
    pipeline(image, data["caption"][2], latents=batch["noise"], guidance_scale=1, **options)
    for name in ("hidden_states", "timestep", "encoder_hidden_states"):
        torch.testing.assert_close(in_training[0][name], in_sampling[0][name], atol=1e-4, rtol=1e-5)
    assert not batch["text"][0, 5:].any() and set(in_training[0]["timestep"][0].tolist()) == {0, 1000}


def test_the_loss_is_the_flow_matching_error_of_the_noisy_frames(flags):
    args = settings(flags | {"use_trajectories": False, "noise_scheduler_kwargs": "{shift: 5}"})
    rules = wan.read_rules(args)
    model = wan.load_transformer(args, rules)
    clean, noise, text = torch.randn(1, 12, 3, 4, 4), torch.randn(1, 12, 3, 4, 4), torch.randn(1, 8, 16)
    loss = Loss(model, rules.shift, rules.timesteps)(
        {"latents": clean, "noise": noise, "text": text, "level": torch.tensor([0.25])}
    )
    noisy = torch.cat([clean[:, :, :1], (0.375 * clean + 0.625 * noise)[:, :, 1:]], dim=2)  # 5s / (1 + 4s)
    output = model(noisy, torch.tensor([[0.0] * 4 + [625.0] * 8]), text).sample
    torch.testing.assert_close(loss[0], torch.nn.functional.mse_loss(output[:, :, 1:], (noise - clean)[:, :, 1:]))


def test_widening_changes_no_output_and_happens_once(flags, tmp_path):
    args = settings(flags | {"use_trajectories": False})
    rules = wan.read_rules(args)
    narrow, wide = (
        wan.load_transformer(args, rules),
        wan.load_transformer(settings(flags | {"use_trajectories": True}), rules),
    )
    latents, rest = torch.randn(1, 24, 2, 4, 4), (torch.tensor([500.0]), torch.randn(1, 8, 16))
    torch.testing.assert_close(wide(latents, *rest).sample, narrow(latents[:, :12], *rest).sample)

    train(VIDEO, flags)
    exported = diffusers.WanTransformer3DModel.from_pretrained(tmp_path / "run/model")
    assert exported.config.in_channels == 24 and exported.patch_embedding.weight[:, 12:].any()
    again = flags | {"pretrained_transformer_path": tmp_path / "run/model", "output_dir": tmp_path / "again"}
    train(VIDEO, again | {"do_train": False, "eval_data_path": flags["data_path"], "num_samples": 1})
    assert read_frames(tmp_path / "again/validation/step-0/clip-0.mp4", range(5), 64, 96).std() > 0
    assert "needs Track_Traj" in refused(VIDEO, again | {"use_trajectories": False, "output_dir": tmp_path / "other"})


def test_an_export_without_trajectories_runs_in_the_stock_pipeline(flags, base, tmp_path):
    train(VIDEO, flags | {"use_trajectories": False, "fsdp": True, "gradient_checkpointing": True}, ranks=2)
    transformer = diffusers.WanTransformer3DModel.from_pretrained(tmp_path / "run/model")
    pipeline = diffusers.WanImageToVideoPipeline.from_pretrained(base / "pipeline", transformer=transformer)
    options = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2, "max_sequence_length": 8}
    frames = pipeline(Image.new("RGB", (32, 32)), "a red disc moves", **options).frames
    assert frames.shape == (1, 5, 32, 32, 3) and np.isfinite(frames).all()


def test_the_update_and_evaluation_are_the_same_on_any_layout(flags, base, tmp_path):
    flags |= {"optim": "sgd", "eval_data_path": base / "valid.csv", "point_keep_ratio": 1, "num_samples": 3}
    train(VIDEO, flags)
    for ranks, changes in ((2, {"cache_latents": True}), (4, {"fsdp": True, "dataloader_num_workers": 2})):
        other = tmp_path / f"on-{ranks}"
        train(VIDEO, flags | changes | {"output_dir": other}, ranks)
        torch.testing.assert_close(weights(other / "model"), weights(tmp_path / "run/model"), atol=1e-6, rtol=1e-4)
        for name in ("loss", "grad_norm", "eval_loss"):
            torch.testing.assert_close(logged(other, name), logged(tmp_path / "run", name), rtol=1e-4, atol=0)
        assert [row["video_path"] for row in read_jsonl(other / "predictions.jsonl")] == [
            f"valid/{n}.mp4" for n in range(3)
        ]
        assert len([*other.glob("validation/step-[03]/clip-[012].mp4")]) == 6
    assert [step for step, _ in logged(other, "eval_loss")] == [0, 3]


def test_with_a_warm_cache_no_encoder_is_loaded(flags, tmp_path):
    train(VIDEO, flags | {"cache_latents": True})
    script = edited(VIDEO, tmp_path, prelude("import diffusers; diffusers.WanImageToVideoPipeline = None"))
    train(script, flags | {"cache_latents": True, "output_dir": tmp_path / "warm"})
    assert_same_run(tmp_path / "run", tmp_path / "warm")


def test_noise_levels_cover_their_bands_and_draws_differ(flags):
    args = settings(flags)
    rules, (data, _) = wan.read_rules(args), clips.load_data(args)
    steps = [
        batches.step_draws(
            step,
            data,
            clip_format(args, rules),
            batch_size=10,
            seed=args.seed,
            levels=1000,
            faster_chance=args.faster_motion_prob,
            blank_caption_chance=args.text_mask_ratio,
            blank_image_chance=args.noised_image_dropout,
        )
        for step in range(30)
    ]
    assert all(sorted(round(1000 * (1 - draw.level)) // 100 for draw in step) == [*range(10)] for step in steps)
    assert len({draw.seed for step in steps for draw in step}) == 300 and {step[0].frames for step in steps} == {5, 9}
    assert 0.2 < np.mean([draw.blank_caption for step in steps for draw in step]) < 0.4


def test_frames_and_tracks_start_together_and_bad_clips_are_named(flags, tmp_path, capsys):
    write_mp4(
        tmp_path / "count.mp4",
        np.arange(0, 240, 8, dtype=np.uint8)[:, None, None, None].repeat(32, 1).repeat(32, 2).repeat(3, 3),
    )
    write_mp4(tmp_path / "short.mp4", np.zeros((12, 32, 32, 3), np.uint8))
    (tmp_path / "broken.mp4").write_bytes((tmp_path / "count.mp4").read_bytes()[:300])
    row = {"Structured_Text_Prompt": '["a disc", "unused"]', "valid_duration": "[3, 28]", "Obj_Info": '[[["disc", 2]]]'}
    row |= {"width": 320, "height": 320, "Track_Traj": json.dumps([[[[[20 * frame, 160]] for frame in range(25)]]])}
    (tmp_path / "tables").mkdir()
    write_table(
        tmp_path / "tables/a.csv", [{"video_path": name, **row} for name in ("short.mp4", "broken.mp4", "gone.mp4")]
    )
    write_table(tmp_path / "tables/b.csv", [{**row, "video_path": "count.mp4"}])  # its columns are in another order
    args = settings(
        flags | {"data_path": tmp_path / "tables", "video_folder": tmp_path, "point_keep_ratio": 1, "target_width": 32}
    )
    data, _ = clips.load_data(args)
    assert (
        data.summary() == "1 rows, 1 dropped as too short, 2 dropped as unreadable" and data["caption"][0] == "a disc"
    )
    named = capsys.readouterr().out
    assert "short.mp4: 7 usable frames, and 9 are needed" in named and "broken.mp4: " in named and "gone.mp4: " in named
    form = clip_format(args, wan.read_rules(args))
    videos = batches.decode(data, batches.fixed_draw(0, form.fewest_frames, form.stride), form)
    assert (videos["latents"].mean((1, 2, 3)) / 8).round().tolist() == [5, 7, 9, 11, 13]
    np.testing.assert_allclose(videos["trajectory"][1:, 16, :, 1].argmin(1), [8, 12, 16, 20], atol=1)


@pytest.mark.parametrize("cell", ["[[[1, 2]]]", "[[[[[1, 2]], [[1]]]]]", "__import__('os')", '[[[[["x", 1]]]]]'])
def test_a_broken_track_names_its_line(cell, flags, tmp_path):
    table = write_table(tmp_path / "clips.csv", [{"video_path": "a.mp4", "caption": "a", "Track_Traj": cell}])
    with pytest.raises(UsageError, match=r"clips\.csv, line 2"):
        clips.load_data(settings(flags | {"data_path": table}))


def test_tracks_are_blurred_squares_in_each_objects_colour():
    tracks = [np.array([[[100.0, 100.0], [-5.0, 9.0], [np.nan, 9.0]]]), np.array([[[300.0, 200.0]]])]
    (frame,) = draw_tracks(tracks, 1, original=(384, 384), size=(384, 384), dot_radius=15)
    assert [tuple(frame[100, 100]), tuple(frame[200, 300])] == [object_colour(0), object_colour(1)]
    assert frame[9, 0].min() == 255 and 80 < frame[100, 115, 1] < 140 and len({*map(object_colour, range(40))}) == 40


FRAMEINO = """
experiment_name: stage1
output_folder: checkpoints/
logging_name: logging
base_model_path: {base}/pipeline
pretrained_transformer_path:
revision:
variant:
cache_dir:
download_folder_path: {base}
train_csv_relative_path: train.csv
train_video_relative_path: .
train_ID_relative_path: ids
validation_csv_relative_path: valid.csv
validation_video_relative_path: .
validation_ID_relative_path: ids
dataloader_num_workers: 4
target_height: 32
target_width: 32
sample_accelerate_factor: 2
train_frame_num_range: [5, 5]
dot_radius: 7
point_keep_ratio: 0.4
faster_motion_prob: 0.0
noised_image_dropout: 0.0
empty_text_prompt: False
text_mask_ratio: 0.0
max_text_seq_length: 8
resume_from_checkpoint: False
max_train_steps: 4
train_batch_size: 1
gradient_accumulation_steps: 2
checkpointing_steps: 1
checkpoints_total_limit: 2
mixed_precision: no
gradient_checkpointing: True
seed:
validation_step: 2
first_iter_validation: True
num_inference_steps: 2
optimizer: adamw
learning_rate: 3e-5
scale_lr: True
lr_scheduler: constant_with_warmup
lr_warmup_steps: 2
lr_power: 1.0
lr_num_cycles: 1
adam_beta1: 0.9
adam_beta2: 0.999
adam_weight_decay: 1e-04
adam_epsilon: 1e-10
prodigy_beta3:
max_grad_norm: 0.05
initial_grad_norm_ratio: 5
abnormal_norm_clip_start: 1000
enable_slicing: True
enable_tiling: True
train_sampling_steps: 1000
noise_scheduler_kwargs:
  num_train_timesteps: 1000
  shift: 5.0
  use_dynamic_shifting: false
  base_shift:
  max_shift:
  base_image_seq_len:
  max_image_seq_len:
tracker_name:
report_to: tensorboard
allow_tf32: True
nccl_timeout: 1800
"""


def test_a_stage_1_config_runs_unchanged(base, tmp_path):
    (tmp_path / "stage1.yaml").write_text(FRAMEINO.format(base=base))
    output = train(VIDEO, {"config_path": "stage1.yaml", "use_8BitAdam": [], "debug": []}, cwd=tmp_path)
    (warning,) = [line for line in output.splitlines() if "warning" in line.lower()]
    assert "lr_power" in warning and "abnormal_norm_clip_start" in warning
    run = tmp_path / "checkpoints/stage1"
    assert logged(run, "learning_rate") == [(4, 6e-5)] and [step for step, _ in logged(run, "eval_loss")] == [0, 2, 4]
    assert sorted(path.name for path in run.glob("checkpoint-*")) == ["checkpoint-3", "checkpoint-4"]
    assert any((run / "logging").iterdir()) and "AdamW8bit" in (run / "checkpoint-4/state.json").read_text()
    assert "is finished" in train(VIDEO, {"config": run / "run.yaml", "resume_from_checkpoint": "latest"}, cwd=tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_frame_num_range": "8,8"}, "not 8: 5, 9, 13"),
        ({"target_width": 40}, "multiple of 16, such as 32"),
        ({"train_frame_num_range": "13,13"}, "No row is left: 9 dropped as too short"),
        ({"base_model_path": "./nowhere"}, "no such folder"),
        ({"base_model_path": None}, "go together"),
        ({"config": "wan2.2-ti2v-5b", "base_model_path": None}, "cannot load Wan-AI/Wan2.2-TI2V-5B-Diffusers"),
    ],
    ids=str,
)
def test_mistakes(changes, message, flags):
    assert message in refused(VIDEO, flags | changes) and not flags["output_dir"].exists()


def test_bf16_is_refused_where_the_hardware_lacks_it(flags, tmp_path):
    script = edited(VIDEO, tmp_path, prelude("torch.cpu._is_avx512_bf16_supported = bool"))
    assert "Use --mixed_precision no" in refused(script, flags | {"mixed_precision": "bf16"})


@pytest.mark.slow
def test_with_no_arguments_it_learns_to_follow_trajectories(tmp_path):
    train(VIDEO, {}, cwd=tmp_path)
    (run,) = tmp_path.glob("runs/*")
    (_, before), *_, (last, after) = logged(run, "eval_loss")
    assert after < 0.7 * before

    # The sampled shape, in the right half, is where the true one is, in the left.
    frames = np.stack([read_frames(path, range(5), 64, 64) for path in run.glob(f"validation/step-{last}/*.mp4")])
    truth, made = np.split(frames[:, -1, :32].max(-1) > 120, 2, axis=2)
    assert (truth & made).sum() / (truth | made).sum() > 0.5

    shutil.copytree(cache_dir() / "shapes-1/valid", tmp_path / "valid")
    rows = [*csv.DictReader((cache_dir() / "shapes-1/valid.csv").open())]
    table = write_table(
        tmp_path / "shuffled.csv", [row | {"Track_Traj": rows[at - 1]["Track_Traj"]} for at, row in enumerate(rows)]
    )
    train(
        VIDEO, {"config": run / "run.yaml", "do_train": False, "eval_data_path": table, "num_samples": 0}, cwd=tmp_path
    )
    assert json.loads(next(run.glob("eval-*/results.json")).read_text())["eval_loss"] > 1.5 * after


def test_a_size_is_a_whole_number_and_never_a_guess():
    record = dict.fromkeys(clips.COLUMNS) | {"path": "a.mp4", "width": "1280.0", "height": 720}
    assert clips._convert(record, "line 2")["stated_size"] == [1280, 720]
    with pytest.raises(UsageError, match=r"line 2: .*'1\.280' is not a whole number"):
        clips._convert(record | {"width": "1.280"}, "line 2")
