# The paper's Table 2. VQA v2 has no explanations, so phase two's model first writes its own. See docs/experiments.md.
train_file: runs/data/vqa/train.jsonl
validation_file: runs/data/vqa/validation.jsonl
output_dir: runs/vqa-v2

model_name_or_path: runs/phase-two
config: {recipe: paper, label_smoothing: 0.1, dropout: 0.1}
max_self_explained: 1000000  # all
ddp_timeout: 36000  # processes wait for one another while they explain

learning_rate: 3.0e-5
num_train_epochs: 5
per_device_train_batch_size: 32
gradient_accumulation_steps: 4
per_device_eval_batch_size: 64
warmup_steps: 0.06
weight_decay: 0.01
bf16: auto

eval_strategy: steps
eval_explained: true
eval_steps: 2000
save_steps: 2000
max_eval_samples: 5000
load_best_model_at_end: true
metric_for_best_model: criterion
save_total_limit: 2
logging_steps: 100
