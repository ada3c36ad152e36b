# What the scripts in tools/ share.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# Open MPI refuses root without these, and containers often have no other user.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1

# Prints the calling script's opening comment, and exits with the given status.
usage() {
  sed -n '2,/^[^#]/s/^# \?//p' "$0" >&2
  exit "$1"
}

# Installs those of the Debian packages that are missing.
install_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian, so nothing is installed. The build needs: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  [[ ${#missing[@]} -gt 0 ]] || return 0
  if [[ $EUID -ne 0 ]]; then
    as_root=(sudo)
    if ! command -v sudo >/dev/null; then
      echo "These packages are missing, and installing them needs root: ${missing[*]}" >&2
      exit 1
    fi
  fi
  echo "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Makes build/python/NAME, a Python environment with tools/requirements/NAME.txt, unless it is
# up to date.
python_environment() {
  local folder=$root/build/python/$1 requirements=$root/tools/requirements/$1.txt
  cmp -s "$requirements" "$folder/requirements.txt" && return
  install_packages python3-venv
  python3 -m venv --clear "$folder"
  "$folder/bin/pip" install --quiet --no-compile --requirement "$requirements"
  cp "$requirements" "$folder/requirements.txt"
}
