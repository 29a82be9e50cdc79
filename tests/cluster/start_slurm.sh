#!/usr/bin/env bash
# A SLURM cluster of two nodes on this host, until this script's input ends. Its configuration is FOLDER/slurm.conf.
#
#   tests/cluster/isolated tests/cluster/start_slurm.sh FOLDER
set -euo pipefail
[[ -n ${DRAFTSMITH_TEST_ISOLATED:-} ]] || { echo "Run this under tests/cluster/isolated." >&2 && exit 2; }
D=$1
mkdir -p "$D"/{state,log,run,spool/n1,spool/n2,munge}
chmod 755 "$D" "$D/munge"
export SLURM_CONF=$D/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmUser=root
SlurmdUser=root
AuthType=auth/munge
AuthInfo=socket=$D/munge/socket,cred_expire=10
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation=$D/state
SlurmdSpoolDir=$D/spool/%n
SlurmctldPidFile=$D/run/controller.pid
SlurmdPidFile=$D/run/%n.pid
SlurmctldLogFile=$D/log/controller.log
SlurmdLogFile=$D/log/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
JobCompType=jobcomp/filetxt
JobCompLoc=$D/log/jobs.txt
MpiDefault=none
MailProg=/bin/true
MessageTimeout=60
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=2
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=n1 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17001 CPUs=1 RealMemory=4000
NodeName=n2 NodeHostname=localhost NodeAddr=127.0.0.1 Port=17002 CPUs=1 RealMemory=4000
PartitionName=urgent Nodes=n1,n2 PriorityTier=2 Default=YES MaxTime=INFINITE State=UP
PartitionName=spare Nodes=n1,n2 PriorityTier=1 MaxTime=INFINITE State=UP
END

daemons=()
stop() {
  scancel --user root || true
  for _ in {1..40}; do [[ -n $(squeue --noheader) ]] && sleep 1; done
  kill "${daemons[@]}"
  wait
}
trap stop EXIT
mungekey --create --keyfile "$D/munge/key"
munged --foreground --key-file "$D/munge/key" --socket "$D/munge/socket" --pid-file "$D/munge/pid" \
  --seed-file "$D/munge/seed" 2>"$D/log/munge.log" &
daemons+=($!)
for _ in {1..100}; do [[ -S $D/munge/socket ]] || sleep 0.1; done
slurmctld -D -c 2>/dev/null &
daemons+=($!)
for node in n1 n2; do
  slurmd -D -N "$node" 2>/dev/null &
  daemons+=($!)
done
for _ in {1..60}; do [[ $(sinfo --noheader --partition spare --format '%D %T') == "2 idle" ]] && break || sleep 1; done
sinfo --noheader --partition spare --format '%D %T'
read -r || true
