# video_diffusion: Wan2.2-TI2V-5B on 81 frames of 1280x704. Add --data_path, and --fsdp to fit 80 GB GPUs.
objective: video_diffusion
base_model_path: Wan-AI/Wan2.2-TI2V-5B-Diffusers
target_height: 704
target_width: 1280
train_frame_num_range: [81, 81]
gradient_checkpointing: true
allow_tf32: true
dataloader_num_workers: 4
per_device_train_batch_size: 1
gradient_accumulation_steps: 2
max_steps: 1000
learning_rate: 3e-5
lr_scheduler_type: constant_with_warmup
warmup_steps: 100
weight_decay: 1e-4
adam_epsilon: 1e-10
max_grad_norm: 0.05
logging_steps: 10
save_total_limit: 8
export_dtype: bf16
