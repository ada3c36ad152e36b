#!/usr/bin/env bash
# Starts a two-node Slurm in a scratch folder, and runs tools/slurm/train.sbatch on it. It all lives
# in network and process namespaces of its own, so it reaches no real cluster and leaves nothing.
#   slurm_test.sh PROGRAM        Exits with 77, for "skipped", where the machine cannot do this.
set -euo pipefail
export MOIETY=$1 PATH=$PATH:/usr/sbin
source_dir=$(cd "$(dirname "$0")/../.." && pwd)

skip() { echo "SKIPPED: $*" && exit 77; }
if [[ ${2:-} != inside ]]; then
  for program in slurmctld slurmd sbatch munged ip unshare; do
    command -v $program >/dev/null || skip "$program is not installed"
  done
  [[ $EUID -eq 0 ]] || skip "Slurm's daemons need root"
  isolate=(unshare --net --pid --fork --kill-child --mount-proc)
  "${isolate[@]}" true || skip "this machine allows no private namespaces"
  scratch=$(mktemp -d /tmp/moiety-slurm-XXXXXX)
  trap 'rm -rf "$scratch"' EXIT
  "${isolate[@]}" "$0" "$MOIETY" inside "$scratch"
  exit
fi

scratch=$3
cd "$scratch"
unset "${!SLURM_@}" "${!SBATCH_@}"
export SLURM_CONF=$scratch/slurm.conf OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self OMPI_MCA_btl_tcp_if_include=lo
export OMPI_MCA_oob_tcp_if_include=lo PMIX_MCA_gds=hash

fail() {
  echo "FAILED: $*"
  tail -n 15 ./*.out ./{n1,n2,slurmctld}.log
  exit 1
}

wait_until() {
  local deadline=$((SECONDS + 60))
  until "$@"; do
    ((SECONDS < deadline)) || fail "it never came true that: $*"
    sleep 0.1
  done
}

nodes_are_idle() { [[ $(sinfo --noheader --format '%D %t' 2>/dev/null) == "2 idle" ]]; }
job_is() { [[ $(squeue --noheader --states all --jobs "$job" --format %T) == "$1" ]]; }
steps_of() { grep -c '' "$1/metrics.jsonl" 2>/dev/null || true; }
is_past() { [[ $(steps_of "$1") -gt $2 ]]; }

start_slurm() {
  ip link set lo up
  ip address add 127.0.0.2/8 dev lo
  chmod 755 .
  mkdir -p state n1 n2 tmp/n1 tmp/n2
  local host
  host=$(hostname -s)
  echo CgroupPlugin=cgroup/v1 >cgroup.conf
  cat >slurm.conf <<EOF
ClusterName=test
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=16817
SlurmUser=root
AuthInfo=socket=$scratch/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=$scratch/state
SlurmdSpoolDir=$scratch/%n
SlurmctldPidFile=$scratch/slurmctld.pid
SlurmdPidFile=$scratch/%n.pid
SlurmctldLogFile=$scratch/slurmctld.log
SlurmdLogFile=$scratch/%n.log
TmpFS=$scratch/tmp/%n
MailProg=$(type -P true)
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
KillWait=20
ReturnToService=2
NodeName=n1 NodeHostname=$host NodeAddr=127.0.0.1 Port=16818 CPUs=1
NodeName=n2 NodeHostname=$host NodeAddr=127.0.0.1 Port=16819 CPUs=1
PartitionName=all Nodes=ALL Default=YES State=UP
EOF
  (umask 077 && head -c 128 /dev/urandom >munge.key)
  munged --force --key-file="$scratch/munge.key" --socket="$scratch/munge.socket" \
    --pid-file="$scratch/munge.pid" --log-file="$scratch/munge.log" \
    --seed-file="$scratch/munge.seed"
  slurmctld
  slurmd -N n1
  slurmd -N n2
  wait_until nodes_are_idle
}

# The job reads its length from the file each time that it starts.
set_steps() {
  cat >run.txtpb <<EOF
device: CPU
model { width: 16 layers: 1 attention { heads: 2 } experts { count: 4 } }
data { train { path: "$source_dir/tests/fixtures/checkpoint-v1/text.txt" } sequence_length: 16 }
train { steps: $1 global_batch: 4 }
optimizer { schedule_steps: 100 }
parallel { threads: 1 }
EOF
}

# Signals a job, which must save, requeue itself, resume, and end with the bits of an unbroken run.
signal_and_requeue() {
  local launcher=$1 steps
  set_steps 1000000
  job=$(MOIETY_LAUNCHER=$launcher sbatch --parsable --nodes=2 --ntasks-per-node=1 --time=30 \
    --output="$launcher.out" "$source_dir/tools/slurm/train.sbatch" run.txtpb "$launcher")
  wait_until is_past "$launcher" 2
  scancel --batch --signal=USR1 "$job"
  wait_until job_is PENDING
  steps=$(($(steps_of "$launcher") + 10))
  set_steps $steps
  # Slurm would wait two minutes, and it fails a job that starts in the second in which it ended.
  scontrol update "jobid=$job" StartTime=now+2
  wait_until job_is COMPLETED
  for line in "on 2 ranks" "since a signal" "resuming after step $((steps - 10))"; do
    grep -q "$line" "$launcher.out" || fail "$launcher: the log lacks '$line'"
  done

  mpirun --oversubscribe -np 2 "$MOIETY" train run.txtpb "output=$launcher-unbroken" >/dev/null
  for file in model means variances; do
    cmp "$launcher"{,-unbroken}"/checkpoints/$(printf step-%08d $steps)/$file.safetensors" ||
      fail "$launcher: other bits"
  done
  cmp <(cut -d, -f1,2 "$launcher/metrics.jsonl") <(cut -d, -f1,2 "$launcher-unbroken/metrics.jsonl") ||
    fail "$launcher: other losses"
  echo "$launcher: signalled after step $((steps - 10)), requeued, resumed, same bits at $steps"
}

# scancel must save too, but the job must not come back.
cancel() {
  set_steps 1000000
  job=$(sbatch --parsable --nodes=2 --ntasks-per-node=1 --output=cancelled.out \
    "$source_dir/tools/slurm/train.sbatch" run.txtpb cancelled)
  wait_until is_past cancelled 2
  scancel "$job"
  wait_until job_is CANCELLED
  [[ $(<cancelled/status) == stopped ]] || fail "scancel: it did not save"
  echo "scancel: saved, and not requeued"
}

plain_srun() {
  set_steps 2
  local status=0
  srun --mpi=none --nodes=2 "$MOIETY" train run.txtpb output=plain &>plain.out || status=$?
  [[ $status -eq 2 && ! -e plain && $(grep -c '^moiety: ' plain.out) -eq 1 ]] ||
    fail "separate rank 0s were not refused, once"
  srun --mpi=none --ntasks=1 "$MOIETY" train run.txtpb output=plain &>plain.out ||
    fail "srun's only task did not run"
  echo "plain srun: two tasks refused, one runs"
}

start_slurm
plain_srun
signal_and_requeue srun
signal_and_requeue mpirun
cancel
