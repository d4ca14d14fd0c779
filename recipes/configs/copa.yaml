# lomo_finetune: SuperGLUE, the likelier cause or effect.
objective: lomo_finetune
model_name_or_path: HuggingFaceTB/SmolLM2-360M
data_path: aps/super_glue
dataset_config_name: copa
eval_split: validation
question_format: "{premise}<{question}>"
question_replacements: [".<=><", "<effect>=> so", "<cause>=> because"]
choice_formats: ["{choice1}", "{choice2}"]
per_device_train_batch_size: 16
gradient_checkpointing: true
num_train_epochs: 3
warmup_ratio: 0.1
eval_strategy: epoch
save_total_limit: 1
