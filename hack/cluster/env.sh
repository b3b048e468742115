# Sourced by the cluster's scripts: the lab's own programs, and never the user's kubeconfig.
. "$(dirname "${BASH_SOURCE[0]}")/../env.sh"
HERE=$HACK/cluster
DEBS=$LAB/cluster/debs
HUB_IP=10.200.0.1
export PATH=$LAB/cluster/conda/bin:$DEBS/usr/bin:$DEBS/usr/sbin:$DEBS/sbin:$DEBS/bin:/usr/sbin:/usr/bin:/sbin:/bin
LIBRARIES=$DEBS/usr/lib/$(uname -m)-linux-gnu
export LD_LIBRARY_PATH=$LIBRARIES XTABLES_LIBDIR=$LIBRARIES/xtables
export KUBECONFIG=$STATE/admin.conf HOME=$STATE/home TMPDIR=$STATE/tmp

# retry SECONDS COMMAND... : runs COMMAND until it succeeds.
retry() {
  local deadline=$((SECONDS + $1))
  until "${@:2}" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || fail "gave up waiting for: ${*:2} (logs are in $STATE/log)"
    sleep 0.2
  done
}
