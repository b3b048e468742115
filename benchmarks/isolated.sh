#!/bin/bash
# isolated.sh COMMAND... : runs COMMAND in network, mount and PID namespaces of its own. It can then
# make and shape links without touching the host's, and leaves nothing running.
set -euo pipefail
export PATH=$PATH:/usr/sbin:/sbin BENCHMARK_ISOLATED=1 TORCH_CPP_LOG_LEVEL=ERROR
command -v tc >/dev/null || { echo "error: the benchmark needs ip and tc, from iproute2" >&2; exit 1; }
user=()
[ "$(id -u)" = 0 ] || user=(--map-root-user)
exec unshare "${user[@]}" --net --mount --pid --fork --kill-child --mount-proc \
  bash -c 'mount -t tmpfs tmpfs /run && "$@"; exit' - "$@"
