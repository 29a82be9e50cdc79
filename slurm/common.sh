# shellcheck shell=bash
# Each sbatch file sources this. It sets up the environment, and defines run_step, which requeues a stopped job.
set -euo pipefail

REQUEUE=75
# The bare id of an array's last task names the whole array.
JOB=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_}${SLURM_ARRAY_TASK_ID:-$SLURM_JOB_ID}
is_out_of_time=
trap 'is_out_of_time=1; scancel --signal=TERM "$JOB"' USR1
trap : TERM # The step gets the signal too, and needs time to save.

if [[ -n ${DRAFTSMITH_ENV:-} ]]; then
  set +eu
  # shellcheck source=/dev/null
  source "$DRAFTSMITH_ENV"
  set -eu
fi
export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-280} # The launcher waits this long for a save.

# A job with one process and several GPUs spreads the target over them.
spread=()
if ((${SLURM_GPUS_ON_NODE:-0} > 1)); then spread=(--device spread); fi

step_options=()
run_step() {
  local step status=$REQUEUE
  if [[ -z $is_out_of_time ]]; then
    # In the background, because bash runs no trap while it waits for a command in the foreground.
    srun --ntasks-per-node=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --wait=120 "${step_options[@]}" \
      bash "$DRAFTSMITH_HOME/slurm/task.sh" "$@" &
    step=$!
    while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
    wait "$step" && status=0 || status=$?
  fi
  # A job that was cancelled is no longer RUNNING, and must stay cancelled.
  if [[ $status != 0 && ($status == "$REQUEUE" || -n $is_out_of_time) ]] &&
    [[ $(squeue --noheader --job "$JOB" --format %T) == RUNNING ]]; then
    echo "Requeueing job $JOB." >&2
    scontrol requeue "$JOB"
  fi
  exit "$status"
}
