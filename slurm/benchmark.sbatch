#!/usr/bin/env bash
# Evaluates each drafter with each setting, which is a string of `draftsmith eval` flags. Task N reports to OUT/N.
#
#   sbatch --array=0-3 --gpus-per-node=1 slurm/benchmark.sbatch OUT A/drafter B/drafter -- '--batch-size 1' '--batch-size 8'
#
#SBATCH --job-name=draftsmith-benchmark
#SBATCH --nodes=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@300
#SBATCH --open-mode=append
DRAFTSMITH_HOME=${DRAFTSMITH_HOME:-$SLURM_SUBMIT_DIR}
source "$DRAFTSMITH_HOME/slurm/common.sh"

out=$1 task=${SLURM_ARRAY_TASK_ID:-0} drafters=()
shift
while (($#)) && [[ $1 != -- ]]; do drafters+=("$1") && shift; done
settings=("${@:2}")
((${#settings[@]})) || settings=("")
if ((task >= ${#drafters[@]} * ${#settings[@]})); then
  echo "error: ${#drafters[@]} drafters with ${#settings[@]} settings leave no work for task $task." >&2
  exit 2
fi
# xargs splits a setting into words as a shell would, quotes included, and runs none of it.
mapfile -d '' flags < <(xargs --no-run-if-empty printf '%s\0' <<<"${settings[task % ${#settings[@]}]}")
wait $! || exit 2
run_step python "$DRAFTSMITH_HOME/eval/benchmark.py" --drafter "${drafters[task / ${#settings[@]}]}" \
  --out "$out/$task" "${flags[@]}" "${spread[@]}"
