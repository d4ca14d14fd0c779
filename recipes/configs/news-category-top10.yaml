# classify: ten categories of English news.
objective: classify
model_name_or_path: FacebookAI/roberta-base
data_path: heegyu/news-category-balanced-top10
eval_fraction: 0.1
text_column: short_description
label_column: category
label_names:
  - ENTERTAINMENT
  - POLITICS
  - WELLNESS
  - TRAVEL
  - STYLE & BEAUTY
  - PARENTING
  - HEALTHY LIVING
  - QUEER VOICES
  - FOOD & DRINK
  - BUSINESS
max_length: 64
num_train_epochs: 5
learning_rate: 5e-5
per_device_train_batch_size: 8
warmup_ratio: 0.05
eval_strategy: epoch
save_strategy: epoch
