# DDP: every rank has the whole drafter. It is the fastest while that fits. Set --num_processes to the number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
num_machines: 1
mixed_precision: "no"    # the recipe's runtime.dtype decides
dynamo_config: {dynamo_backend: "no"}
