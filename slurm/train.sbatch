#!/usr/bin/env bash
# Runs every unfinished stage, with one rank on each GPU. It takes the flags of `draftsmith run`.
#
#   sbatch --nodes=2 --gpus-per-node=8 slurm/train.sbatch --recipe large/eagle3 --out runs/eagle3
#
#SBATCH --job-name=draftsmith-train
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
DRAFTSMITH_HOME=${DRAFTSMITH_HOME:-$SLURM_SUBMIT_DIR}
source "$DRAFTSMITH_HOME/slurm/common.sh"

config=${DRAFTSMITH_LAUNCH:-ddp}
[[ -f $config ]] || config=$DRAFTSMITH_HOME/recipes/accelerate/$config.yaml
processes=${DRAFTSMITH_PROCESSES:-${SLURM_GPUS_ON_NODE:-1}}
if python -c 'from importlib.metadata import version; exit(not version("torch").startswith("2.11."))'; then
  echo "warning: torch 2.11 kills a stopped job after 30 s, which may cut its last checkpoint off. Upgrade torch." >&2
fi
nodes=$SLURM_JOB_NUM_NODES
if [[ -n ${DRAFTSMITH_SERVER:-} ]]; then
  source "$DRAFTSMITH_HOME/slurm/server.sh"
  nodes=$((nodes - 1))
  step_options=(--nodes="$nodes" --exclude="$server_node")
  set -- "$@" --set "corpus.server.url=$server_url"
fi
# This script runs on the job's first node.
run_step accelerate launch --config_file "$config" \
  --num_machines "$nodes" --num_processes $((nodes * processes)) --machine_rank=NODE \
  --main_process_ip "${DRAFTSMITH_MASTER:-$(hostname)}" --main_process_port $((20000 + SLURM_JOB_ID % 10000)) \
  "$DRAFTSMITH_HOME/train/distill.py" "$@"
