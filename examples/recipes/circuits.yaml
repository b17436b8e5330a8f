# The default, tuned on the diagrams of examples/draw_circuits.py. docs/tuning.md goes through it.
model_name_or_path: default
use_peft: true
train_file: runs/circuits-data/train.jsonl
validation_file: runs/circuits-data/test.jsonl
output_dir: runs/circuits
num_train_epochs: 2

# For speed on a CPU: each photo passes through the vision tower once, and its questions share their prefix.
vision_cache_dir: runs/vision-cache
questions_per_photo: 8
per_device_train_batch_size: 1
per_device_eval_batch_size: 24
bf16: auto
use_cpu: true
