# A small model, from scratch, on generated shapes. `make demo` runs it.
#   msgen prepare --shapes 20000 --validation 0.02 --test 0.02 --output runs/shapes-data
#   msgen train examples/recipes/shapes.yaml
train_file: runs/shapes-data/train.jsonl
validation_file: runs/shapes-data/validation.jsonl
output_dir: runs/shapes

from_scratch: true
config:
  image_size: 96
  vision_config:
    layer_type: basic
    embedding_size: 16
    hidden_sizes: [16, 32, 64]
    depths: [1, 1, 1]
    out_indices: [2, 3]
  d_model: 96
  encoder_layers: 2
  decoder_layers: 2
  encoder_attention_heads: 4
  decoder_attention_heads: 4
  encoder_ffn_dim: 192
  decoder_ffn_dim: 192
  max_position_embeddings: 128
  init_std: 0.1
  # Exact edges are mostly noise here; weighted in full, they drown the one token that holds the answer.
  coordinate_loss_weight: 0.2
  attention_loss_weight: 3.0
  dropout: 0.0
  label_smoothing: 0.0

max_steps: 1500
per_device_train_batch_size: 32
per_device_eval_batch_size: 128
learning_rate: 2.0e-3
warmup_steps: 0.06
generation_max_length: 40
logging_steps: 100
save_steps: 500
save_total_limit: 1
