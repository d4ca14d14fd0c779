# causal_lm: reviews that follow a control code. For other data, change label_names and sample_prompts.
objective: causal_lm
model_name_or_path: openai-community/gpt2
data_path: fancyzhx/yelp_polarity
eval_split: test
text_format: "topic: {label}\n{text}"
label_names: [negative, positive]
sample_prompts: ["topic: negative\n", "topic: positive\n"]
num_samples: 5
max_new_tokens: 64
max_length: 256
num_train_epochs: 10
learning_rate: 5e-5
per_device_train_batch_size: 8
warmup_ratio: 0.05
eval_strategy: epoch
save_strategy: epoch
