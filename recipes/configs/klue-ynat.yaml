# classify: topics of Korean headlines.
objective: classify
model_name_or_path: skt/kogpt2-base-v2
data_path: klue/klue
dataset_config_name: ynat
eval_split: validation
text_column: title
label_column: label
label_names: [IT과학, 경제, 사회, 생활문화, 세계, 스포츠, 정치]
max_length: 64
num_train_epochs: 3
learning_rate: 5e-5
per_device_train_batch_size: 8
warmup_ratio: 0.05
eval_strategy: epoch
save_strategy: epoch
