"""What a finished run hands over: the trained tensors, their tokenizer and config, and the model card."""
