# What slurm_test.sh tries on its cluster.
# shellcheck shell=bash disable=SC2154,SC2034
cases=(separate_copies mpi_plugin signal_and_requeue cancel lost_ranks own_error array preempt)

state_of() { squeue --noheader --states all --jobs "$1" --format %T; }
job_is() { [[ $(state_of "$job") == "$1" ]]; }
steps_of() { grep -c '' "$1/metrics.jsonl" 2>/dev/null || true; }
is_past() { [[ $(steps_of "$1") -gt $2 ]]; }
has_stopped() { [[ $(<"$1/status") == stopped ]]; }
steps_are_gone() { ! pgrep --exact --runstates D,R,S slurmstepd >/dev/null; }
times_logged() { [[ $(grep -c "$2" "$1.out") -eq $3 ]]; }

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

# submit OUTPUT SBATCH_OPTION [key=value ...]
submit() {
  job=$(sbatch --parsable --ntasks-per-node=1 --time=30 --output="$1.out" "$2" \
    "$source_dir/tools/slurm/train.sbatch" run.txtpb "$1" "${@:3}")
}

start_long_job() {
  set_steps 1000000
  submit "$@"
  wait_until is_past "$1" 2
}

# Slurm would wait two minutes. It fails a job that starts in the second in which it ended, or while
# its last start's daemons are still cleaning up.
restart_soon() {
  wait_until job_is PENDING
  wait_until steps_are_gone
  scontrol update "jobid=$job" StartTime=now+2
}

# A job must save, requeue itself, resume, and end with the bits of an unbroken run.
signal_and_requeue() {
  local launcher steps
  for launcher in srun mpirun; do
    MOIETY_LAUNCHER=$launcher start_long_job $launcher --nodes=2
    scancel --batch --signal=USR1 "$job"
    wait_until job_is PENDING
    steps=$(($(steps_of $launcher) + 10))
    set_steps $steps
    restart_soon
    wait_until job_is COMPLETED
    for line in "on 2 ranks" "since a signal" "resuming after step $((steps - 10))"; do
      grep -q "$line" $launcher.out || fail "$launcher: the log lacks '$line'"
    done

    mpirun --oversubscribe -np 2 "$MOIETY" train run.txtpb output=$launcher-unbroken >/dev/null
    for file in model means variances; do
      cmp $launcher{,-unbroken}"/checkpoints/$(printf step-%08d $steps)/$file.safetensors" ||
        fail "$launcher: other bits"
    done
    cmp <(cut -d, -f1,2 $launcher/metrics.jsonl) <(cut -d, -f1,2 $launcher-unbroken/metrics.jsonl) ||
      fail "$launcher: other losses"
    echo "$launcher: signalled after step $((steps - 10)), requeued, resumed, same bits at $steps"
  done
}

# scancel must save too, but the job must not come back. On one node, only the script can tell
# mpirun's rank.
cancel() {
  local launcher nodes=2
  for launcher in srun mpirun; do
    MOIETY_LAUNCHER=$launcher start_long_job cancelled-$launcher --nodes=$((nodes--))
    scancel "$job"
    wait_until job_is CANCELLED
    has_stopped cancelled-$launcher || fail "scancel did not save under $launcher"
    echo "$launcher: scancel saved, and did not requeue"
  done
}

# Preemption is a requeue by someone else.
preempt() {
  MOIETY_LAUNCHER=mpirun start_long_job preempted --nodes=2
  scontrol requeue "$job"
  wait_until job_is PENDING
  has_stopped preempted || fail "preemption did not save under mpirun"
  scancel "$job"
  echo "mpirun: preemption saved"
}

signal_second_rank() {
  local process
  for process in $(pgrep --exact "$(basename "$MOIETY")"); do
    if grep -q -z -x SLURM_PROCID=1 "/proc/$process/environ"; then kill "-$1" "$process"; fi
  done
}

# A frozen rank is what the others see of a failed node before Slurm does.
lost_ranks() {
  mkdir link && ln -s "$MOIETY" link/
  MOIETY=$PWD/link/${MOIETY##*/} MOIETY_RETRIES=1 start_long_job lost --nodes=2 parallel.timeout_s=5
  signal_second_rank STOP
  wait_until job_is PENDING
  grep -q "rank 1 on n2 did not arrive" lost.out || fail "the frozen rank was not named"

  # A checkpoint earns it a new retry, which a rank that dies without a word takes.
  restart_training
  scancel --batch --signal=USR1 "$job"
  restart_training
  signal_second_rank KILL
  # A start that cannot be launched counts too.
  wait_until job_is PENDING
  rm -r link
  restart_soon
  wait_until job_is FAILED
  times_logged lost "so the job is requeued" 2 || fail "it was not requeued once for each checkpoint"
  grep -q "not requeued again" lost.out || fail "it did not say why it gave up"
  echo "lost ranks: requeued, but only once without a new checkpoint"
}

restart_training() {
  wait_until job_is PENDING
  rm lost/status
  restart_soon
  wait_until test -e lost/status
}

own_error() {
  set_steps 20
  submit diverged --nodes=2 optimizer.learning_rate=1e30
  wait_until job_is FAILED
  grep -q "not finite in 3 steps" diverged.out || fail "it failed for another reason"
  echo "an error of the run's own: not requeued"
}

array() {
  set_steps 1000000
  submit element-%a --array=0-1
  wait_until is_past element-0 2
  wait_until is_past element-1 2
  local array=$job
  job=${array}_1
  scancel --batch --signal=USR1 "$job"
  wait_until job_is PENDING
  [[ $(state_of "${array}_0") == RUNNING ]] || fail "the last element requeued the first"
  scancel "$array"
  wait_until nodes_are_idle
  echo "array: the last element requeued only itself"
}

# The program here only says which plugin started it.
mpi_plugin() {
  # shellcheck disable=SC2016
  printf '#!/bin/sh\necho "pmix=${PMIX_RANK:-} pmi2=${PMI_RANK:-}"\n' >which-plugin
  chmod +x which-plugin
  expect_plugin() {
    MOIETY=$PWD/which-plugin submit "$1" --nodes=1
    wait_until job_is COMPLETED
    grep -q -x "$2" "$1.out" || fail "$1: $(<"$1.out") instead of $2"
  }
  expect_plugin no-choice "pmix=0 pmi2="
  SLURM_MPI_TYPE=pmi2 expect_plugin users-choice "pmix= pmi2=0"
  echo MpiDefault=pmi2 >>slurm.conf
  scontrol reconfigure
  expect_plugin sites-choice "pmix= pmi2=0"
  sed -i /^MpiDefault/d slurm.conf
  scontrol reconfigure
  echo "MPI plugin: the user's, or else the site's, or else pmix"
}

# Runs a command in the shell of `srun --pty`, which has two tasks.
in_terminal() {
  echo "$1; echo status \$?; exit" |
    SHELL=/bin/sh script --quiet --command "srun --nodes=2 --pty sh" /dev/null >terminal.out
}

separate_copies() {
  set_steps 2
  local status=0 train="$MOIETY train run.txtpb output=plain"
  # shellcheck disable=SC2086
  srun --mpi=none --nodes=2 $train &>plain.out || status=$?
  [[ $status -eq 2 && ! -e plain && $(grep -c '^moiety: ' plain.out) -eq 1 ]] ||
    fail "separate rank 0s were not refused, once"
  in_terminal "srun --overlap --mpi=none --nodes=2 $train"
  if [[ -e plain ]] || ! grep -q "status 2" terminal.out; then
    fail "separate rank 0s were not refused inside srun --pty"
  fi
  in_terminal "$train"
  grep -q "status 0" terminal.out || fail "one process inside srun --pty did not run"
  # shellcheck disable=SC2086
  srun --mpi=none --ntasks=1 $train &>plain.out || fail "srun's only task did not run"
  echo "plain srun: two tasks refused, also inside srun --pty; one runs"
}
