#!/usr/bin/env bash
# Submits a whole run: the corpus as an array, then training, then the benchmark as an array. See docs/clusters.md.
#
#   slurm/submit.sh --out DIR [OPTION VALUE]... -- --recipe NAME [flags of `draftsmith run`]
#
#   --account, --partition, --time   Passed on to sbatch.
#   --env FILE                       A file that each job sources, to load modules or activate an environment.
#   --parts N                        The number of jobs that write the corpus (default 4).
#   --nodes N                        The number of nodes for training (default 1).
#   --gpus N                         GPUs on each training node (default 1).
#   --decode-gpus N                  GPUs for each corpus and benchmark job (default 1).
#   --gpu-type NAME                  The type of GPU to ask for, such as h100.
#   --mem SIZE                       Memory for each node of each job, such as 200G (default 32G for each GPU).
#                                    With "default", no job asks for memory.
#   --cpus N                         CPUs for each GPU, or for each node if it has no GPU (default 4).
#   --launch NAME|FILE               ddp (the default), zero2, zero3, fsdp, or a config file for `accelerate launch`.
#   --drafter D                      Another drafter to benchmark. It may be repeated.
#   --setting FLAGS                  Flags of `draftsmith eval` to benchmark each drafter with. It may be repeated.
#   --server FLAGS                   Run the target on a vLLM server, on one more node of the training job. That job is
#                                    then the only one. FLAGS are further flags of `vllm serve`, and may be ''.
#   --server-env FILE                A file that is sourced for the server alone, to activate vLLM's environment.
set -euo pipefail
fail() { echo "error: $*" >&2 && exit 2; }

DRAFTSMITH_HOME=$(cd "$(dirname "$0")/.." && pwd)
out='' parts=4 nodes=1 gpus=1 decode_gpus=1 cpus=4 gpu_type='' mem='' has_server='' common=() drafters=() settings=()
while (($#)) && [[ $1 != -- ]]; do
  [[ $1 != --help ]] || { sed -n '2,/^set/s/^# \?//p' "$0" && exit; }
  (($# > 1)) || fail "$1 needs a value."
  case $1 in
  --out) out=$2 ;;
  --account | --partition | --time) common+=("$1=$2") ;;
  --env) [[ -f $2 ]] && DRAFTSMITH_ENV=$(realpath -s "$2") || fail "--env $2: no such file." ;;
  --launch) [[ -f $2 || -f $DRAFTSMITH_HOME/recipes/accelerate/$2.yaml ]] && DRAFTSMITH_LAUNCH=$2 || fail "--launch $2: no such config." ;;
  --parts | --nodes | --gpus | --decode-gpus | --cpus)
    [[ $2 =~ ^[1-9][0-9]*$ || $1$2 == *gpus0 ]] || fail "$1 $2: give a number."
    name=${1#--} && printf -v "${name//-/_}" %s "$2" ;;
  --gpu-type) [[ $2 =~ ^[[:alnum:]_.-]+$ ]] && gpu_type=$2: || fail "--gpu-type $2: give a name that \`sinfo -o %G\` lists." ;;
  --mem) [[ $2 =~ ^([0-9]+[KMGT]?|default)$ ]] && mem=$2 || fail "--mem $2: give a size, such as 200G." ;;
  --drafter) drafters+=("$2") ;;
  --setting) settings+=("$2") ;;
  --server) xargs true <<<"$2" && DRAFTSMITH_SERVER_FLAGS=$2 has_server=1 || fail "--server '$2' is not a list of flags." ;;
  --server-env) [[ -f $2 ]] && DRAFTSMITH_SERVER_ENV=$(realpath -s "$2") || fail "--server-env $2: no such file." ;;
  *) fail "unknown option $1. Put the run's own flags after --, and see --help." ;;
  esac
  shift 2
done
[[ -n $out && $# -gt 1 ]] || fail "give --out DIR, and after -- the run's flags. See --help."
for drafter in "${drafters[@]}"; do
  for setting in "${settings[@]:-}"; do
    [[ -f $drafter/draftsmith.json || $setting == *--target* ]] ||
      fail "--drafter $drafter is no folder that records its target. Give each --setting a --target."
  done
done
run=("${@:2}" --out "$out")
if [[ -n $has_server ]]; then
  ((${#drafters[@]} + ${#settings[@]} == 0)) || fail "--server leaves out the benchmark, so give no --drafter or --setting."
  # The job sets the address, once it knows its nodes. A shared_storage_path among the run's flags wins.
  storage=$(realpath -m "$out/hidden-states")
  run=(--set "corpus.server.shared_storage_path='${storage//\'/\'\'}'" "${run[@]}") # quoted as YAML
  run+=(--set corpus.server.url=http://localhost:8000)
  export DRAFTSMITH_SERVER=$out/serve-hidden-states.sh DRAFTSMITH_SERVER_FLAGS DRAFTSMITH_SERVER_ENV
fi
((gpus)) || decode_gpus=0
export DRAFTSMITH_HOME DRAFTSMITH_ENV DRAFTSMITH_LAUNCH DRAFTSMITH_PARTS=$parts

# The login node has internet access, and a mistake found here costs no time in the queue.
in_env() { (set +u && { [[ -z ${DRAFTSMITH_ENV:-} ]] || source "$DRAFTSMITH_ENV"; } && "$@"); }
for setting in "${settings[@]}"; do
  in_env xargs draftsmith eval --drafter "$out/drafter" --out "$out/benchmark" --check-flags <<<"$setting" ||
    fail "--setting '$setting' is not a list of flags that \`draftsmith eval\` takes."
done
in_env draftsmith download "${run[@]}"
mkdir -p "$out/logs"

submit() { # STAGE GPUS [options of sbatch]... -- [arguments]...
  local stage=$1 resources=(--cpus-per-task=$((cpus * ($2 ? $2 : 1)))) log=%j job
  (($2 == 0)) || resources+=(--gpus-per-node="$gpu_type$2")
  if [[ -z $mem ]] && (($2)); then resources+=(--mem="$((32 * $2))G"); fi
  [[ ${mem:-default} == default ]] || resources+=(--mem="$mem")
  [[ $stage == train ]] || log=%A_%a
  shift 2
  while [[ $1 != -- ]]; do resources+=("$1") && shift; done
  job=$(sbatch --parsable --kill-on-invalid-dep=yes "${common[@]}" "${resources[@]}" \
    --output="${out//%/%%}/logs/$stage-$log.log" "$DRAFTSMITH_HOME/slurm/$stage.sbatch" "${@:2}")
  last=${job%%;*}
  echo "$stage $last"
}

if [[ -n $has_server ]]; then
  submit train "$gpus" --nodes=$((nodes + 1)) -- "${run[@]}"
  exit
fi
tasks=$(((1 + ${#drafters[@]}) * (${#settings[@]} ? ${#settings[@]} : 1)))
submit corpus "$decode_gpus" --array="0-$((parts - 1))" -- "${run[@]}"
submit train "$gpus" --dependency="afterok:$last" --nodes="$nodes" -- "${run[@]}"
submit benchmark "$decode_gpus" --dependency="afterok:$last" --array="0-$((tasks - 1))" \
  -- "$out/benchmark" "$out/drafter" "${drafters[@]}" -- "${settings[@]}"
