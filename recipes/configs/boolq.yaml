# lomo_finetune: SuperGLUE, yes-or-no questions about a passage.
objective: lomo_finetune
model_name_or_path: HuggingFaceTB/SmolLM2-360M
data_path: aps/super_glue
dataset_config_name: boolq
eval_split: validation
question_format: "{passage}\nQuestion: {question}?\nAnswer:"
choice_formats: ["No", "Yes"]
per_device_train_batch_size: 16
gradient_checkpointing: true
num_train_epochs: 3
warmup_ratio: 0.1
eval_strategy: epoch
save_total_limit: 1
