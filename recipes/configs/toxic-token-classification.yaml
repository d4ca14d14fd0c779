# tag_tokens: which words make a comment toxic.
objective: tag_tokens
model_name_or_path: openai-community/gpt2
data_path: heegyu/toxic-spans
eval_split: test
text_column: text
spans_column: probability
span_threshold: 0.5
label_names: [non-toxic, toxic]
class_weights: [1, 100]
max_length: 128
num_train_epochs: 5
learning_rate: 5e-5
per_device_train_batch_size: 8
warmup_ratio: 0.05
eval_strategy: epoch
save_strategy: epoch
