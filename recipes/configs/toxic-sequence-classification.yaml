# classify: whether a comment is toxic.
objective: classify
model_name_or_path: openai-community/gpt2
data_path: heegyu/toxic_conversations_balanced
eval_split: test
text_column: text
label_column: label
label_names: [non-toxic, toxic]
max_length: 128
num_train_epochs: 5
learning_rate: 5e-5
per_device_train_batch_size: 8
warmup_ratio: 0.05
eval_strategy: epoch
save_strategy: epoch
