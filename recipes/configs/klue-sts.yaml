# classify: whether two Korean sentences mean the same.
objective: classify
model_name_or_path: skt/kogpt2-base-v2
data_path: klue/klue
dataset_config_name: sts
eval_split: validation
text_format: "1: {sentence1}\n2:{sentence2}"
label_column: labels.binary-label
label_names: [negative, positive]
max_length: 64
num_train_epochs: 3
learning_rate: 5e-5
per_device_train_batch_size: 8
warmup_ratio: 0.05
eval_strategy: epoch
save_strategy: epoch
