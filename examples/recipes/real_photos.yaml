# The paper-size model, warm-started, for about an hour on two CPU cores. docs/results.md prepares its data.
train_file: [runs/coco-val/train.jsonl, runs/coco-train/train.jsonl, runs/gqa/train.jsonl]
validation_file: [runs/coco-val/validation.jsonl, runs/gqa/validation.jsonl]
output_dir: runs/real-photos

text_model_name_or_path: facebook/bart-base
vision_model_name_or_path: microsoft/resnet-50
# 49 coarse tokens keep fusion cheap, and the Pointer still gets 14 x 14 patches.
resnet_stages: [3, 4]
freeze_vision: true
config:
  image_size: 224

max_steps: 2000
per_device_train_batch_size: 16
per_device_eval_batch_size: 32
learning_rate: 1.5e-4
new_parameters_learning_rate: 5.0e-4
warmup_steps: 0.06
weight_decay: 0.01
bf16: auto
use_cpu: true
max_eval_samples: 128
generation_max_length: 64
logging_steps: 25
save_steps: 200
save_total_limit: 1
