# vision_language: stage 1, which trains only the connector, on captions. Add --data_path, or datasets.
model:
  model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
  train_only: ["*.connector.*"]  # in a LLaVA: "*.multi_modal_projector.*"
run:
  objective: vision_language
  output_dir: runs/vlm-connector
  num_train_epochs: 1
  per_device_train_batch_size: 8
  global_batch_size: 256
  learning_rate: 1e-4
  lr_scheduler_type: cosine
  warmup_ratio: 0.05
  weight_decay: 0.01
  adam_beta2: 0.99
  save_total_limit: 1
