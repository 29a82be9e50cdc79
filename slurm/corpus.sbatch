#!/usr/bin/env bash
# Each task of the array writes its share of the shards. It takes the flags of `draftsmith corpus`.
#
#   sbatch --array=0-15 --gpus-per-node=1 slurm/corpus.sbatch --recipe large/eagle3 --out runs/eagle3
#
#SBATCH --job-name=draftsmith-corpus
#SBATCH --nodes=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
DRAFTSMITH_HOME=${DRAFTSMITH_HOME:-$SLURM_SUBMIT_DIR}
source "$DRAFTSMITH_HOME/slurm/common.sh"

part=${SLURM_ARRAY_TASK_ID:-0}/${DRAFTSMITH_PARTS:-${SLURM_ARRAY_TASK_COUNT:-1}}
run_step python "$DRAFTSMITH_HOME/data/build.py" "$@" --part "$part" "${spread[@]}"
