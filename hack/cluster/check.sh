#!/bin/bash
# Says at once if this machine cannot run the local cluster.
. "$(dirname "$0")/../env.sh"
[ "$(uname -s)" = Linux ] || fail "the local cluster needs Linux"
[ "$(id -u)" = 0 ] || fail "the local cluster's nodes need root"
[ -d /sys/fs/cgroup/memory ] || fail "the local cluster needs cgroup v1, and this machine has v2"
for program in apt-get gcc git openssl nsenter setpriv unshare; do
  command -v $program >/dev/null || fail "the local cluster needs $program"
done
