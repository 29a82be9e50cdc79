#!/usr/bin/env bash
# Runs a node's command. `accelerate launch` hides its processes' exit status, so a stop by signal becomes 75 here.
is_stopped=
trap 'is_stopped=1' TERM # SLURM signals every process of a step, so there is nothing to pass on
"${@/#--machine_rank=NODE/--machine_rank=$SLURM_NODEID}"
status=$?
if [[ $status != 0 && -n $is_stopped ]]; then exit 75; fi
exit "$status"
