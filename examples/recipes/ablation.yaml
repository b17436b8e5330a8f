# One run of benchmarks/ablations.py, which gives the data, the starting weights and the variant.
config:
  recipe: paper
  image_size: 96
  vision_config:
    layer_type: basic
    embedding_size: 16
    hidden_sizes: [16, 32, 64]
    depths: [1, 1, 1]
  d_model: 96
  encoder_layers: 2
  decoder_layers: 2
  encoder_attention_heads: 4
  decoder_attention_heads: 4
  encoder_ffn_dim: 192
  decoder_ffn_dim: 192
  max_position_embeddings: 128
  init_std: 0.1
  coordinate_loss_weight: 0.2
  dropout: 0.0
  label_smoothing: 0.0

per_device_train_batch_size: 32
per_device_eval_batch_size: 256
learning_rate: 2.0e-3
warmup_steps: 0.06
direct_task_ratio: 0.0
max_calibration_samples: 0
generation_max_length: 40
dataloader_num_workers: 0

eval_strategy: steps
load_best_model_at_end: true
metric_for_best_model: criterion
save_total_limit: 2
logging_steps: 100
disable_tqdm: true
