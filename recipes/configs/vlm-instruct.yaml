# vision_language: stage 2, which tunes all of stage 1's export, on conversations. Add --data_path, or datasets.
model:
  model_name_or_path: ./runs/vlm-connector/model
  gradient_checkpointing: true
run:
  objective: vision_language
  output_dir: runs/vlm-instruct
  num_train_epochs: 1
  per_device_train_batch_size: 2
  global_batch_size: 128
  learning_rate: 2e-5
  lr_scheduler_type: cosine
  warmup_ratio: 0.05
  weight_decay: 0.01
  adam_beta2: 0.99
  save_total_limit: 1
