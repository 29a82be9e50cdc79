# Every process has the whole drafter. The fastest choice while it fits; --num_processes is the number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
num_machines: 1
mixed_precision: "no"    # the recipe's runtime.dtype decides
dynamo_config: {dynamo_backend: "no"}
