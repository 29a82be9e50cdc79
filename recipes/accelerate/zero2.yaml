# DeepSpeed ZeRO-2: gradients and optimizer state are sharded over the ranks. It needs `pip install '.[deepspeed]'`.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
num_machines: 1
mixed_precision: "no"    # the recipe's runtime.dtype decides, as its train keys do for batches and clipping
dynamo_config: {dynamo_backend: "no"}
deepspeed_config:
  zero_stage: 2
  zero3_init_flag: false
  deepspeed_multinode_launcher: standard
