#!/bin/bash
# run.sh COMMAND... : starts a two-node cluster, runs COMMAND beside it, and removes the cluster.
#
# Everything, COMMAND included, lives in private network and PID namespaces with no link to the
# host. When this script ends, however it ends, the kernel ends all of it.
set -euo pipefail
. "$(dirname "$0")/env.sh"

"$HERE/check.sh"
exec {lock}>"$LAB/cluster/lock"
flock -n $lock || fail "the local cluster is already running"

# The cluster's cgroups lie below the caller's, so that the caller's limits bind it.
cgroups=() name=weightsync-lab-$(cksum <<<"$LAB" | cut -d" " -f1)
while IFS=: read -r _ controller path; do
  controller=${controller#name=}
  cgroups+=("/sys/fs/cgroup/${controller:-unified}${path%/}/$name")
done </proc/self/cgroup

remove_cgroups() {
  for cgroup in "${cgroups[@]}"; do
    [ ! -d "$cgroup" ] || retry 30 find "$cgroup" -depth -type d -delete
  done
}

stop() {
  trap '' INT TERM
  if [ -n "${hub:-}" ]; then
    kill -KILL "$hub" 2>/dev/null || true
    wait "$hub" 2>/dev/null || true
  fi
  remove_cgroups
}

remove_cgroups
trap stop EXIT
trap 'exit 130' INT TERM
rm -rf "$STATE"
mkdir -p "$STATE"/{log,home,tmp}
for cgroup in "${cgroups[@]}"; do
  echo "$cgroup" >>"$STATE/cgroups"
  for folder in "$cgroup" "$cgroup"/node{1,2}; do
    mkdir "$folder"
    for setting in cpuset.cpus cpuset.mems; do
      [ ! -e "$folder/$setting" ] || cat "$folder/../$setting" >"$folder/$setting"
    done
  done
done

# A background job's input would otherwise be /dev/null.
setpriv --pdeathsig KILL unshare --net --mount --uts --ipc --pid --fork --kill-child --mount-proc \
  --propagation private "$HERE/hub.sh" "$@" <&0 &
hub=$!
status=0
wait $hub || status=$?
hub=
exit $status
