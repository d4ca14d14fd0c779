# mbart_translate: reply in a dialogue with FLAN-T5. Add --data_path, with the columns context and response.
model_name_or_path: google/flan-t5-small
source_prefix: "Continue the dialogue: "
source_column: context
target_column: response
max_length: 256
global_batch_size: 16
learning_rate: 3e-4
warmup_ratio: 0.05
rouge: true
