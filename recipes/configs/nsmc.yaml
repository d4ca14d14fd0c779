# classify: sentiment of Korean film reviews.
objective: classify
model_name_or_path: skt/kogpt2-base-v2
data_path: e9t/nsmc
dataset_revision: refs/convert/parquet
eval_split: test
text_column: document
label_column: label
label_names: [negative, positive]
max_length: 128
num_train_epochs: 3
learning_rate: 5e-5
per_device_train_batch_size: 8
warmup_ratio: 0.05
eval_strategy: epoch
save_strategy: epoch
