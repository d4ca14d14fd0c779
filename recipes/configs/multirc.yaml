# lomo_finetune: SuperGLUE, whether an answer about a paragraph is right.
objective: lomo_finetune
model_name_or_path: HuggingFaceTB/SmolLM2-360M
data_path: aps/super_glue
dataset_config_name: multirc
eval_split: validation
question_format: "{paragraph}\nQuestion: {question}\nIs \"{answer}\" a correct answer?\nAnswer:"
label_column: label
choice_formats: ["No", "Yes"]
per_device_train_batch_size: 16
gradient_checkpointing: true
num_train_epochs: 3
warmup_ratio: 0.1
eval_strategy: epoch
save_total_limit: 1
