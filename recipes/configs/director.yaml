# director: a Korean model that can be steered between two classes. Add --data_path.
objective: director
model_name_or_path: skt/kogpt2-base-v2
director_gamma_train: 0.2
director_gamma_generate: 5
sample_prompts: [오늘]
num_samples: 10
max_new_tokens: 32
max_length: 128
num_train_epochs: 50
learning_rate: 5e-5
per_device_train_batch_size: 8
warmup_ratio: 0.05
eval_strategy: epoch
save_strategy: epoch
