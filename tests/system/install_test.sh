#!/usr/bin/env bash
# Installs a finished build, and uses it from elsewhere as a user and as another project would.
#   tests/system/install_test.sh CMAKE BUILD
set -euo pipefail
cmake=$1 build=$2
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
prefix="$scratch/a prefix"
on_ranks() { mpirun --oversubscribe --mca pml ob1 -np "$@"; }
expect() {
  "${@:2}" || {
    echo "Expected that $1" >&2
    exit 1
  }
}

"$cmake" --install "$build" --prefix "$prefix" >installed.log
example=$("$prefix/bin/moiety" --help | sed -n 's/^  moiety train "\(.*quickstart.txtpb\)"$/\1/p')
expect "the help names the installed example" test -f "$example"
on_ranks 2 "$prefix/bin/moiety" train "$example" device=CPU train.steps=2 train.global_batch=2 \
  model.width=24 model.layers=1 model.experts.width=8
expect "its text is the installed copy" grep -qF "$prefix/share" runs/quickstart/config.txtpb

XDG_CACHE_HOME=$scratch/cache "$prefix/bin/moiety-tokenize" --query 2>complaint || true
expect "a query installs nothing" test ! -e cache
expect "a query says what to run" grep -q -- '--help` once' complaint

"$cmake" -S "$prefix/share/moiety/examples/own_router" -B router -G Ninja \
  -DCMAKE_PREFIX_PATH="$prefix" >configured.log
"$cmake" --build router
on_ranks 1 router/own_router >alone
on_ranks 3 router/own_router >spread
paste alone spread | tee both
# shellcheck disable=SC2016
expect "the router's model learns, and alike on 1 and 3 ranks" awk '
  NR == 1 { first = $4 }
  { last = $4; if ($4 - $8 > 1e-3 || $8 - $4 > 1e-3) differs = 1 }
  END { exit !(NR > 2 && first > 3 && last < 0.1 && !differs) }' both
