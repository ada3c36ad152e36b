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

# Runs the command that follows a stage's name, and prints how long it took.
timed() (
  TIMEFORMAT="== $1: %0R s, with %0U + %0S s of CPU time"
  time "${@:2}"
)

# Asks for no password from someone who may not use sudo at all, as on a cluster.
can_sudo() {
  command -v sudo >/dev/null || return 1
  sudo -n true 2>/dev/null || [[ -t 0 && " $(id -nG) " =~ \ (sudo|admin|wheel)\  ]]
}

# By their names in Debian.
# shellcheck disable=SC2034
{
  libraries=(libopenmpi-dev libabsl-dev libprotobuf-dev libdnnl-dev libhwy-dev nlohmann-json3-dev
    libxxhash-dev zlib1g-dev libarchive-dev libdeflate-dev)
  media_libraries=(libpng-dev libsndfile1-dev libsoxr-dev libjpeg-dev libmpg123-dev libwebp-dev
    libeigen3-dev libexif-dev libzimg-dev)
  test_libraries=(libgtest-dev libgmock-dev libopenblas-dev)
}
without_root="conda-forge has them all, and needs no root (see docs/install.md):
  conda env create -f $root/environment.yml && conda activate moiety"

has_conda_environment() {
  [[ -n ${CONDA_PREFIX:-} && -x $CONDA_PREFIX/bin/c++ && -d $CONDA_PREFIX/include/hwy ]]
}

# Installs those of the Debian packages that are missing, unless environment.yml stands in for them.
# After --check COMMAND, that runs first, and again once the lists of packages are up to date.
install_packages() {
  ! has_conda_environment || return 0
  local check=true
  if [[ $1 == --check ]]; then check=$2 && shift 2; fi
  if ! command -v dpkg-query >/dev/null; then
    printf '%s\n' "This is not Debian, so nothing is installed. By Debian's names, this needs: $*" \
      "$without_root" >&2
    return
  fi
  local package missing=() as_root=()
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  [[ ${#missing[@]} -gt 0 ]] || return 0
  "$check"
  if [[ $EUID -ne 0 ]]; then
    as_root=(sudo)
    if ! can_sudo; then
      printf '%s\n' "These packages are missing, and installing them needs root: ${missing[*]}" \
        "$without_root" >&2
      exit 1
    fi
  fi
  "${as_root[@]}" apt-get update -qq
  "$check"
  echo "Installing ${missing[*]}"
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Makes build/python/NAME, a Python environment with tools/requirements/NAME.txt, unless it is
# up to date. Any modules that follow NAME get their bytecode, with all that they import.
python_environment() (
  local folder=$root/build/python/$1 requirements=$root/tools/requirements/$1.txt
  cmp -s "$requirements" "$folder/requirements.txt" && return
  # Two jobs may both be the first to need it.
  mkdir -p "${folder%/*}" && exec 9>"$folder.lock" && flock 9
  cmp -s "$requirements" "$folder/requirements.txt" && return
  install_packages python3-venv
  python3 -m venv --clear "$folder"
  "$folder/bin/pip" install --quiet --no-compile --requirement "$requirements"
  local module
  for module in "${@:2}"; do env -u PYTHONDONTWRITEBYTECODE "$folder/bin/python" -c "import $module"; done
  cp "$requirements" "$folder/requirements.txt"
)

# Those changed within three hours of the last commit, or since.
recent_files() {
  {
    git log --since="@$(($(git log -1 --format=%ct) - 3 * 3600))" --name-only --format=
    git ls-files --modified --others --exclude-standard
  } | sort -u
}
