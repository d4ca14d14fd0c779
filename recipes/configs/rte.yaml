# lomo_finetune: SuperGLUE, whether one sentence follows from another.
objective: lomo_finetune
model_name_or_path: HuggingFaceTB/SmolLM2-360M
data_path: aps/super_glue
dataset_config_name: rte
eval_split: validation
question_format: "{premise}\nDoes it follow that: {hypothesis}\nAnswer:"
choice_formats: ["Yes", "No"]
per_device_train_batch_size: 16
gradient_checkpointing: true
num_train_epochs: 3
warmup_ratio: 0.1
eval_strategy: epoch
save_total_limit: 1
