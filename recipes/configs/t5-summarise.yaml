# mbart_translate: summarise with T5. Add --data_path, with the columns document and summary.
model_name_or_path: google-t5/t5-small
source_prefix: "summarize: "
source_column: document
target_column: summary
max_length: 512
global_batch_size: 16
learning_rate: 3e-4
warmup_ratio: 0.05
num_beams: 4
per_device_eval_batch_size: 8
rouge: true
