# video_diffusion: the settings of its embedded sample, which it takes when no model is named.
objective: video_diffusion
target_height: 32
target_width: 32
train_frame_num_range: [5, 5]
sample_accelerate_factor: 1
max_text_seq_length: 8
point_keep_ratio: 1
dot_radius: 48
cache_latents: true
per_device_train_batch_size: 16
per_device_eval_batch_size: 16
learning_rate: 3e-3
warmup_ratio: 0.05
max_steps: 400
logging_steps: 100
num_samples: 4
num_inference_steps: 20
guidance_scale: 1
