# causal_lm: blocks of input_ids, tokenised beforehand. Add --data_path.
objective: causal_lm
model_name_or_path: skt/kogpt2-base-v2
layout: input_ids
max_length: 1024
num_train_epochs: 1
learning_rate: 5e-5
per_device_train_batch_size: 8
warmup_ratio: 0.05
eval_strategy: epoch
save_strategy: epoch
