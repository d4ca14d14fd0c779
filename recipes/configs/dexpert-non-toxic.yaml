# causal_lm: the expert for DExperts decoding, trained on the other comments.
objective: causal_lm
model_name_or_path: openai-community/gpt2
data_path: SetFit/toxic_conversations
eval_split: test
layout: text
row_filter: label < 0.5
add_eos: false
max_length: 128
num_train_epochs: 3
learning_rate: 5e-5
per_device_train_batch_size: 8
warmup_ratio: 0.05
eval_strategy: epoch
save_strategy: epoch
