# lomo_finetune: SuperGLUE, which entity fills the gap in a summary.
objective: lomo_finetune
model_name_or_path: HuggingFaceTB/SmolLM2-360M
data_path: aps/super_glue
dataset_config_name: record
eval_split: validation
question_format: "{passage}\n{query}\nWhat does @placeholder stand for?\nAnswer:"
question_replacements: ["@highlight\n=>- "]
choices_column: entities
label_column: answers
per_device_train_batch_size: 16
gradient_checkpointing: true
num_train_epochs: 3
warmup_ratio: 0.1
eval_strategy: epoch
save_total_limit: 1
