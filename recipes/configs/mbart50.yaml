# mbart_translate: fine-tune mBART-50 on your own pairs. Add --data_path, and other languages if you need them.
model_name_or_path: facebook/mbart-large-50-many-to-many-mmt
src_lang: zh_CN
tgt_lang: en_XX
global_batch_size: 32
per_device_train_batch_size: 16
per_device_eval_batch_size: 8
learning_rate: 3e-5
warmup_ratio: 0.05
label_smoothing_factor: 0.1
num_beams: 5
save_total_limit: 2
