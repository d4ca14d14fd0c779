# causal_lm: Korean lyrics from a title and an artist.
objective: causal_lm
model_name_or_path: heegyu/ajoublue-gpt2-medium
data_path: heegyu/bugs-lyrics
eval_fraction: 0.1
text_format: "제목: {title}\n아티스트: {artist}\n가사:\n{lyrics}"
add_bos: false
max_length: 512
num_train_epochs: 10
learning_rate: 5e-5
per_device_train_batch_size: 8
warmup_ratio: 0.05
eval_strategy: epoch
save_strategy: epoch
