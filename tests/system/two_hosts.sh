#!/usr/bin/env bash
# Runs a command on four ranks of two "hosts": private network namespaces joined by a veth pair.
# Exits with 77 where the machine does not allow that.
set -euo pipefail

case ${TWO_HOSTS_ROLE:-} in
  "")
    if ! command -v ip >/dev/null || ! unshare --net --uts true; then
      echo "two hosts need iproute2 and the right to make namespaces" >&2
      exit 77
    fi
    TWO_HOSTS_ROLE=first exec unshare --net --uts "$0" "$@"
    ;;
  agent) # what mpirun calls in place of ssh
    exec nsenter --target "$SECOND_HOST" --net --uts sh -c "${*:2}"
    ;;
esac

hostname first
unshare --net --uts sh -c 'hostname second && exec sleep 600' &
export SECOND_HOST=$!
trap 'kill $SECOND_HOST' EXIT
until [[ $(nsenter --target $SECOND_HOST --uts hostname) == second ]]; do sleep 0.01; done
ip link add wire type veth peer name wire netns $SECOND_HOST
connect='ip link set lo up && ip link set wire up && ip address add dev wire'
sh -c "$connect 192.0.2.1/24"
nsenter --target $SECOND_HOST --net sh -c "$connect 192.0.2.2/24"

TWO_HOSTS_ROLE=agent mpirun -np 4 --host 192.0.2.1:2,192.0.2.2:2 --bind-to none \
  --mca plm_rsh_agent "$(realpath "$0")" --mca pml ob1 --mca btl tcp,self \
  --mca btl_tcp_if_include wire --mca oob_tcp_if_include wire "$@"
