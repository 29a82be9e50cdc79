# FSDP2: weights, gradients and optimizer state are sharded over the ranks. It can resume at any world size.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 2
num_machines: 1
mixed_precision: "no"    # the recipe's runtime.dtype decides
dynamo_config: {dynamo_backend: "no"}
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: NO_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: SHARDED_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false
