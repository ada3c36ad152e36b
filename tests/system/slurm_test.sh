#!/usr/bin/env bash
# Starts a two-node Slurm in a scratch folder, and runs tools/slurm/train.sbatch on it. It all lives
# in network and process namespaces of its own, so it reaches no real cluster and leaves nothing.
#   slurm_test.sh PROGRAM        Exits with 77, for "skipped", where the machine cannot do this.
#   PROCTRACK  Slurm's process tracking. Default: cgroup, as at most sites, if the test can have a
#              freezer cgroup of its own, and otherwise pgid
#   CASES      some of the functions in slurm_cases.sh, in place of all
set -euo pipefail
export MOIETY=$1 PATH=$PATH:/usr/sbin
source_dir=$(cd "$(dirname "$0")/../.." && pwd)

skip() { echo "SKIPPED: $*" && exit 77; }
if [[ ${2:-} != inside ]]; then
  for program in slurmctld slurmd sbatch munged ip unshare pgrep script; do
    command -v $program >/dev/null || skip "$program is not installed"
  done
  [[ $EUID -eq 0 ]] || skip "Slurm's daemons need root"
  isolate=(unshare --net --pid --fork --kill-child --mount-proc)
  "${isolate[@]}" true || skip "this machine allows no private namespaces"
  scratch=$(mktemp -d /tmp/moiety-slurm-XXXXXX)
  export freezer
  freezer=/sys/fs/cgroup/freezer$(sed -n 's/^[0-9]*:freezer://p' /proc/self/cgroup)/${scratch##*/}
  trap 'rm -rf "$scratch"; [[ ! -d $freezer ]] || find "$freezer" -depth -type d -delete' EXIT
  if [[ -e ${freezer%/*}/tasks ]] && mkdir "$freezer"{,/n1,/n2} 2>/dev/null; then
    export PROCTRACK=${PROCTRACK:-cgroup}
  fi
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

# Each node has a host name of its own, and sees none of the machine's cgroups.
start_node() {
  # shellcheck disable=SC2016
  unshare --uts --mount bash -ec '
    hostname "$1"
    [[ ! -d $freezer ]] || mount --bind "$freezer/$1" cgroup/freezer
    exec slurmd -N "$1"' bash "$1"
}

start_slurm() {
  ip link set lo up
  ip address add 127.0.0.2/8 dev lo
  chmod 755 .
  mkdir -p state n1 n2 tmp/n1 tmp/n2 cgroup/freezer
  local host
  host=$(hostname -s)
  echo "127.0.0.1 localhost $host n1 n2" >hosts
  mount --bind hosts /etc/hosts
  printf '%s\n' CgroupPlugin=cgroup/v1 "CgroupMountpoint=$scratch/cgroup" >cgroup.conf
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
ProctrackType=proctrack/${PROCTRACK:=pgid}
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
SlurmdParameters=config_overrides
KillWait=20
ReturnToService=2
NodeName=n1 NodeAddr=127.0.0.1 Port=16818 CPUs=1
NodeName=n2 NodeAddr=127.0.0.1 Port=16819 CPUs=1
PartitionName=all Nodes=ALL Default=YES State=UP
EOF
  (umask 077 && head -c 128 /dev/urandom >munge.key)
  munged --force --key-file="$scratch/munge.key" --socket="$scratch/munge.socket" \
    --pid-file="$scratch/munge.pid" --log-file="$scratch/munge.log" \
    --seed-file="$scratch/munge.seed"
  slurmctld
  start_node n1
  start_node n2
  wait_until nodes_are_idle
  echo "Slurm tracks processes with proctrack/$PROCTRACK"
}

start_slurm
# shellcheck source=tests/system/slurm_cases.sh
source "$source_dir/tests/system/slurm_cases.sh"
for case in ${CASES:-${cases[*]}}; do
  $case
done
