# shellcheck shell=bash
# Sourced by each sbatch file: the environment, and one step that is requeued if it is stopped.
set -euo pipefail

REQUEUE=75
# The bare id of an array's last task names the whole array.
JOB=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_}${SLURM_ARRAY_TASK_ID:-$SLURM_JOB_ID}
is_out_of_time=
trap 'is_out_of_time=1; scancel --signal=TERM "$JOB"' USR1
trap : TERM # the step gets one too, and must be given time to save

if [[ -n ${DRAFTSMITH_ENV:-} ]]; then
  set +eu
  # shellcheck source=/dev/null
  source "$DRAFTSMITH_ENV"
  set -eu
fi
export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-280} # a launcher's wait for the save

# A job of one process that has several GPUs divides the target among them.
spread=()
if ((${SLURM_GPUS_ON_NODE:-0} > 1)); then spread=(--device spread); fi

run_step() {
  local step status=$REQUEUE
  if [[ -z $is_out_of_time ]]; then
    # In the background, because bash runs no trap while it waits for a command in the foreground.
    srun --ntasks-per-node=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --wait=120 \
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
