# grpo_agent.py: its settings for the embedded game, which a new model must learn by trial and error.
max_new_tokens: 1
max_turns: 3
num_generations: 8
global_batch_size: 16
per_device_train_batch_size: 16
scratch_width: 64
max_steps: 300
logging_steps: 25
eval_fraction: 0.5
