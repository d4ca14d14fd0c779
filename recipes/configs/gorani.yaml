# causal_lm: Korean dialogue written with turn markers.
objective: causal_lm
model_name_or_path: heegyu/ajoublue-gpt2-medium
data_path: heegyu/open-korean-instructions
dataset_revision: singleturn
eval_fraction: 0.05
turn_markers: [<usr>, <bot>, <sys>]
reply_marker: <bot>
add_bos: false
max_length: 1024
num_train_epochs: 10
learning_rate: 1e-4
per_device_train_batch_size: 8
warmup_ratio: 0.05
eval_strategy: epoch
save_strategy: epoch
