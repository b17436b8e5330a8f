# The paper's phase one: captions train the Speaker, and referring expressions the Pointer. See docs/experiments.md.
train_file: [runs/data/captions/train.jsonl, runs/data/refcoco/train.jsonl]
validation_file: [runs/data/captions/validation.jsonl, runs/data/refcoco/validation.jsonl]
output_dir: runs/phase-one

text_model_name_or_path: facebook/bart-base
vision_model_name_or_path: microsoft/resnet-50
config: {recipe: paper, label_smoothing: 0.1, dropout: 0.1}

learning_rate: 1.0e-5
num_train_epochs: 10
per_device_train_batch_size: 32
gradient_accumulation_steps: 4
per_device_eval_batch_size: 64
warmup_steps: 0.06
weight_decay: 0.01
bf16: auto

eval_strategy: steps
eval_steps: 2000
save_steps: 2000
max_eval_samples: 5000
load_best_model_at_end: true
metric_for_best_model: criterion
save_total_limit: 2
logging_steps: 100
