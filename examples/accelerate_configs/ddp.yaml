# A copy of the model on each GPU. Give the launcher --num_processes for your number of them.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_processes: 2
