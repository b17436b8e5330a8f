# The paper's phase two: answers and grounded explanations on GQA-REX. See docs/experiments.md.
train_file: runs/data/rex/train.jsonl
validation_file: runs/data/rex/validation.jsonl
output_dir: runs/phase-two

model_name_or_path: runs/phase-one
config: {recipe: paper, label_smoothing: 0.1, dropout: 0.1}
max_self_explained: 0  # phase one has not learned to explain

learning_rate: 3.0e-5
num_train_epochs: 10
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
