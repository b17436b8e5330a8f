# accelerate launch --config_file examples/accelerate_configs/one_gpu.yaml examples/run_msgen.py --bf16 ...
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
mixed_precision: bf16
num_processes: 1
