# shellcheck shell=bash
# train.sbatch sources this to run a vLLM server for hidden states on one of the job's nodes, until the job ends.
# DRAFTSMITH_SERVER is the run's serve-hidden-states.sh. This sets `server_node` and `server_url`.

server_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | grep -vxF "$SLURMD_NODENAME" | tail -n 1)
address=$(sinfo --noheader --nodes "$server_node" --format %o | head -n 1)
port=$((30000 + SLURM_JOB_ID % 2000))
server_url=http://$address:$port
# Other users can reach the node, so the server gets a key that only this job knows.
DRAFTSMITH_SERVER_KEY=$(python -c 'import secrets; print(secrets.token_hex())')
export DRAFTSMITH_SERVER_KEY no_proxy=${no_proxy:+$no_proxy,}$address

# xargs splits the flags into words as a shell would, and runs none of them.
mapfile -d '' server_flags < <(xargs --no-run-if-empty printf '%s\0' <<<"${DRAFTSMITH_SERVER_FLAGS:-}")
(
  set +eu
  # shellcheck source=/dev/null
  [[ -z $DRAFTSMITH_SERVER_ENV ]] || source "$DRAFTSMITH_SERVER_ENV"
  VLLM_API_KEY=$DRAFTSMITH_SERVER_KEY exec srun --nodes=1 --ntasks=1 --nodelist="$server_node" \
    --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" bash "$DRAFTSMITH_SERVER" --host 0.0.0.0 --port "$port" \
    --tensor-parallel-size "${SLURM_GPUS_ON_NODE:-1}" "${server_flags[@]}"
) &
server=$!
trap 'kill "$server" 2>/dev/null && wait "$server" || true' EXIT

is_healthy() { python -c 'import sys, urllib.request as r; r.urlopen(sys.argv[1], timeout=10)' "$server_url/health"; }
echo "Waiting for the server on $server_node." >&2
until [[ -n $is_out_of_time ]] || is_healthy 2>/dev/null; do
  if ! kill -0 "$server" 2>/dev/null; then
    echo "error: the server ended before it was ready. Its messages are above." >&2
    exit 1
  fi
  sleep 1 || true
done
