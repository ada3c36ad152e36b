#!/usr/bin/env bash
# Trains under Slurm, and requeues itself until the run is finished.
#   sbatch [options] tools/slurm/train.sbatch CONFIG OUTPUT [key=value ...]
# Ask for one task for each GPU, such as --nodes=2 --ntasks-per-node=8 --gpus-per-node=8.
#   MOIETY           the program (default: build/moiety where sbatch was called, or else on the PATH)
#   MOIETY_LAUNCHER  srun (the default) or mpirun
#SBATCH --job-name=moiety
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -uo pipefail

if [[ $# -lt 2 ]]; then
  echo "usage: sbatch [options] train.sbatch CONFIG OUTPUT [key=value ...]" >&2
  exit 2
fi
output=$2
[[ -n ${MOIETY:-} || -e build/moiety ]] || MOIETY=moiety
train=("${MOIETY:-build/moiety}" train "$1" "${@:3}" "output=$output")

case ${MOIETY_LAUNCHER:-srun} in
  srun)
    # From 22.05 on, srun does not take --cpus-per-task from sbatch.
    launch=(srun --mpi=pmix --kill-on-bad-exit=1
      ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"})
    ;;
  mpirun)
    # After SIGTERM, mpirun would leave the ranks only a second or two in which to save.
    launch=(mpirun --bind-to none --mca odls_base_sigkill_timeout 15)
    ;;
  *)
    echo "MOIETY_LAUNCHER must be srun or mpirun, not $MOIETY_LAUNCHER" >&2
    exit 2
    ;;
esac

# Slurm sets this itself only from 23.02 on.
SLURM_JOB_END_TIME=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs "$SLURM_JOB_ID" --format %e)
export SLURM_JOB_END_TIME

# SIGTERM is scancel, preemption or the time limit. It reaches the ranks from Slurm, and then Slurm
# decides whether the job runs again.
terminated=false
trap 'terminated=true' TERM
"${launch[@]}" "${train[@]}" &
launcher=$!
trap 'kill -USR1 "$launcher" 2>/dev/null' USR1

# A trap interrupts `wait`, and the last one gives the launcher's own status.
while kill -0 "$launcher" 2>/dev/null; do wait "$launcher"; done
wait "$launcher" || exit

if ! $terminated && [[ $(<"$output/status") == stopped ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
