# causal_lm: Korean instruction following.
objective: causal_lm
model_name_or_path: heegyu/ajoublue-gpt2-base
data_path: Bingsu/ko_alpaca_data
eval_fraction: 0.1
prompt_format: "<usr>{instruction}\n{input}\n"
completion_format: "<sys>{output}"
truncate: prompt
add_bos: false
max_length: 256
num_train_epochs: 5
learning_rate: 5e-5
per_device_train_batch_size: 8
warmup_ratio: 0.05
eval_strategy: epoch
save_strategy: epoch
