# mbart_translate: a compact model from scratch, for some tens of thousands of short pairs. Add --data_path.
scratch_width: 256
scratch_layers: 3
scratch_vocab_size: 8000
scratch_dropout: 0.1
global_batch_size: 64
per_device_train_batch_size: 64
num_train_epochs: 6
learning_rate: 1.2e-3
warmup_ratio: 0.1
adam_beta2: 0.98
weight_decay: 0.1
label_smoothing_factor: 0.1
max_length: 128
num_beams: 4
eval_steps: 1000
save_total_limit: 2
