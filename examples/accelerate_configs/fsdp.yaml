# Weights and optimiser state sharded over the GPUs. Give the launcher --num_processes for your number of them.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_processes: 2
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT  # so that checkpoints are ordinary ones
  fsdp_cpu_ram_efficient_loading: false  # every process copies from the donors
