# grpo.py: its settings for the embedded sample, which a new model must learn by trial and error.
max_new_tokens: 1
num_generations: 32
global_batch_size: 16
per_device_train_batch_size: 16
max_steps: 100
logging_steps: 10
eval_fraction: 0.15
