# An adapter on SmolVLM-500M. docs/training.md prepares its data.
train_file: runs/default-data/train.jsonl
pointer_file: runs/default-data/pointer.jsonl
output_dir: runs/default
vision_cache_dir: runs/vision-cache

vlm_name_or_path: HuggingFaceTB/SmolVLM-500M-Instruct
use_peft: true
lora_r: 16

pointer_epochs: 4
pointer_learning_rate: 2.0e-3

num_train_epochs: 1
questions_per_photo: 8
per_device_train_batch_size: 2
learning_rate: 4.0e-4
new_parameters_learning_rate: 1.0e-3
warmup_steps: 0.04
weight_decay: 0.05
direct_task_ratio: 0.1
bf16: auto
use_cpu: true
logging_steps: 25
save_steps: 50
save_total_limit: 1
