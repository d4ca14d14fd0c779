# causal_lm: whole documents from a content column. Add --data_path.
objective: causal_lm
model_name_or_path: heegyu/ajoublue-gpt2-medium
text_format: "{content}"
add_bos: true
max_length: 1024
num_train_epochs: 10
learning_rate: 1e-4
per_device_train_batch_size: 8
warmup_ratio: 0.05
eval_strategy: epoch
save_strategy: epoch
