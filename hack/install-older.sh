#!/bin/bash
# install-older.sh RELEASE... : installs older engines, set up for the CPU, in $RUNTIME/older/RELEASE.
# A release whose recipe is unchanged is skipped. These are known to work:
#   sglang-0.5.9  sglang-0.5.20  vllm-0.17.1  vllm-0.26.0  vllm-0.34.0
# They run on the torch of the lab's newer engines, which saves a download of gigabytes for each.
set -euo pipefail
. "$(dirname "$0")/env.sh"

PYTHON=/usr/bin/python3
UV=$LAB/uv/bin/uv
ENGINES=$HACK/engines
export UV_NATIVE_TLS=1 UV_HTTP_TIMEOUT=300
[ -z "${PIP_FIND_LINKS:-}" ] || export UV_FIND_LINKS=$PIP_FIND_LINKS

# install_ENGINE VENV VERSION
install_vllm() {
  grep '^torch==' "$HACK/constraints.txt" >"$scratch/overrides.txt"
  cp -rT "$ENGINES/older" "$scratch/plugin"
  cp -r "$ENGINES/vllm_cpu/vllm_cpu" "$scratch/plugin/"
  install_into "$1" --excludes "$ENGINES/vllm-gpu-only.txt" \
    "vllm==$2" "$scratch/plugin" pip # /server_info lists packages with pip
}

install_sglang() {
  # SGLang imports torchvision, and this pair of releases works together.
  printf 'torch==2.14.1\ntorchvision==0.29.1\n' >"$scratch/overrides.txt"
  install_into "$1" --excludes "$ENGINES/sglang-gpu-only.txt" "sglang==$2"
  local packages=("$1"/lib/*/site-packages)
  cp -r "$ENGINES/sglang_cpu/sgl_kernel" "$ENGINES/older/sglang_cpu_older.py" "${packages[0]}"
  echo "import sglang_cpu_older" >>"${packages[0]}/sgl_kernel/__init__.py"
}

install_into() {
  "$UV" pip install -q -p "$1" --overrides "$scratch/overrides.txt" \
    --excludes "$ENGINES/older/unused.txt" "${@:2}"
}

[ $# -gt 0 ] || fail "name a release, such as vllm-0.17.1"
for release in "$@"; do
  [[ $release =~ ^(vllm|sglang)-[0-9][0-9a-z.]*$ ]] || fail "unknown release: $release"
done
[ -x "$UV" ] || fail "the lab has no uv yet: run hack/install.sh nccl"

umask 022 # pods read the lab as another user
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
recipe=$(find "$0" "$HACK/constraints.txt" "$ENGINES" -type f ! -name '*.pyc' -exec sha256sum {} + |
  cut -d" " -f1 | LC_ALL=C sort | sha256sum)
for release in "$@"; do
  venv=$RUNTIME/older/$release
  [ "$(cat "$venv/.installed" 2>/dev/null)" != "$recipe" ] || continue
  echo "Installing $release" >&2
  rm -rf "$venv"
  "$UV" venv -q -p $PYTHON "$venv"
  "install_${release%-*}" "$venv" "${release#*-}"
  echo "$recipe" >"$venv/.installed"
done
