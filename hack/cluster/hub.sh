#!/bin/bash
# PID 1 of the cluster: wires the network, starts the control plane and nodes, then runs COMMAND.
set -euo pipefail
. "$(dirname "$0")/env.sh"
[ $$ = 1 ] || fail "start the cluster with run.sh"

echo "Starting the local cluster" >&2
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
hostname hub
ip link set lo up
ip link add bridge0 type bridge
ip addr add $HUB_IP/24 dev bridge0
ip link set bridge0 up
for node in 1 2; do
  other=$((3 - node))
  ip netns add node$node
  ip link add to-node$node type veth peer name eth0 netns node$node
  ip link set to-node$node master bridge0 up
  ip -n node$node link set lo up
  ip -n node$node addr add 10.200.0.1$node/24 dev eth0
  ip -n node$node link set eth0 up
  ip -n node$node route add 10.96.0.0/16 via $HUB_IP
  ip -n node$node route add 10.244.$other.0/24 via 10.200.0.1$other
  ip route add 10.244.$node.0/24 via 10.200.0.1$node
done

"$HERE/images.sh"
"$HERE/control-plane.sh"
for node in 1 2; do
  (
    while read -r cgroup; do echo $BASHPID >"$cgroup/node$node/cgroup.procs"; done <"$STATE/cgroups"
    exec env -i WEIGHTSYNC_LAB="$LAB" nsenter --net=/run/netns/node$node \
      unshare --mount --uts --ipc --cgroup --pid --fork --kill-child --mount-proc \
      --propagation private "$HERE/node.sh" $node
  ) >"$STATE/log/node$node.log" 2>&1 </dev/null &
done
retry 120 kubectl wait --for=condition=Ready node/node1 node/node2 --timeout=1s
retry 60 kubectl get serviceaccount default

export WEIGHTSYNC_LAB_KUBECONFIG=$KUBECONFIG
"$@"
