# causal_lm.py: tune a chat model on conversations with LoRA. Give --data_path.
objective: causal_lm
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
lora_r: 16
global_batch_size: 16
num_train_epochs: 2
lr_scheduler_type: cosine
warmup_ratio: 0.05
eval_on_start: true
logging_steps: 5
