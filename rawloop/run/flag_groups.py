"""The headings under which --help lists a recipe's flags."""

from fnmatch import fnmatchcase

OWN = "For this task"
# A flag goes under the first heading that has a pattern for it.
GROUPS = {
    "Most runs need only these": """model_name_or_path prompt data_path eval_data_path output_dir preview lora_r
        learning_rate global_batch_size num_train_epochs max_steps max_length config""",
    OWN: "",
    "Data": """datasets weight eval_fraction encoding header dataset_* *_split control_strings dataloader_num_workers
        *chat_template chat_date""",
    "The model": "revision tokenizer_name config_name disable_dropout scratch_*",
    "LoRA": "lora_* use_rslora load_in_4bit merge_adapter",
    "Memory and speed": """per_device_* gradient_* recompute_share fsdp cpu_offload mixed_precision dtype allow_tf32
        torch_compile activation_offloading""",
    "The optimizer and its rate": "optim lr_* warmup_* min_lr_ratio decay_ratio weight_decay adam_* max_grad_norm seed",
    "Evaluating and logging": """do_* eval_strategy eval_steps eval_on_start logging_steps report_to project run_name
        peak_tflops""",
    "Saving and resuming": "save_* resume_* stop_after_step metric_for_best_model greater_is_better ddp_timeout",
    "The export": "export_dtype max_shard_size",
}


def in_groups(entries: dict[str, str]) -> list[str]:
    """Return a paragraph for each heading, given each flag's text by its name."""
    left, groups = dict(entries), {}
    for heading, patterns in GROUPS.items():
        names = (name for pattern in patterns.split() for name in entries if fnmatchcase(name, pattern))
        groups[heading] = [left.pop(name) for name in names if name in left]
    groups[OWN] = [*left.values()]
    return ["\n".join([f"{heading}:", *texts]) for heading, texts in groups.items() if texts]
