# distill_on_policy.py: its settings for the embedded sample, whose replies are the end of a review.
max_new_tokens: 2
global_batch_size: 32
per_device_train_batch_size: 32
scratch_width: 64
learning_rate: 2.0e-3
max_steps: 200
logging_steps: 25
