#!/bin/bash
# node.sh N : PID 1 of one node, in network, mount, PID, UTS, IPC and cgroup namespaces of its own.
set -euo pipefail
. "$(dirname "$0")/env.sh"
[ $$ = 1 ] || fail "start the cluster with run.sh"
NODE=node$1 ADDRESS=10.200.0.1$1 FOLDER=$STATE/node$1
hostname "$NODE"
mkdir -p "$FOLDER"/{lib,log,cni,sysctl}

# A node can write to the lab and to nothing else on the host.
mount --bind "$LAB" "$LAB"
mount -o remount,bind,ro /
mount -t tmpfs tmpfs /run
mount --bind "$FOLDER/lib" /var/lib
mount --bind "$FOLDER/log" /var/log

# A read-only sysfs, with cgroups rooted at this node's own.
umount -R -l /sys
mount -t sysfs -o ro sysfs /sys
mount -t tmpfs tmpfs /sys/fs/cgroup
while IFS=: read -r _ controller _; do
  name=${controller#name=}
  target=/sys/fs/cgroup/${name:-unified}
  mkdir "$target"
  case $controller in
    "") mount -t cgroup2 cgroup2 "$target" ;;
    name=*) mount -t cgroup -o "none,$controller" cgroup "$target" ;;
    *) mount -t cgroup -o "$controller" cgroup "$target" ;;
  esac
done </proc/self/cgroup

# The host's sysctls are read-only. Those that kubelet insists on are plain files with its values.
for folder in kernel vm fs; do mount --bind -o ro /proc/sys/$folder /proc/sys/$folder; done
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  key=${setting%=*}
  echo "${setting#*=}" >"$FOLDER/sysctl/${key//\//.}"
  mount --bind "$FOLDER/sysctl/${key//\//.}" "/proc/sys/$key"
done
mount --make-rshared / # new peer groups, since the namespace began private: nothing leaks out
echo 1 >/proc/sys/net/ipv4/ip_forward # belongs to this network namespace

cat >"$FOLDER/cni/10-lab.conflist" <<JSON
{"cniVersion": "1.0.0", "name": "lab", "plugins": [
  {"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true,
   "ipMasq": false, "ipam": {"type": "host-local", "subnet": "10.244.$1.0/24"}}]}
JSON

cat >"$FOLDER/containerd.toml" <<TOML
version = 2
disabled_plugins = [
  "io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.btrfs", "io.containerd.snapshotter.v1.devmapper",
  "io.containerd.snapshotter.v1.zfs",
]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:lab"
  restrict_oom_score_adj = true # root may lack CAP_SYS_RESOURCE
  disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "$DEBS/usr/lib/cni"
  conf_dir = "$FOLDER/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  base_runtime_spec = "$FOLDER/container.json"
TOML

cat >"$FOLDER/kubelet.yaml" <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: $ADDRESS
authentication: {x509: {clientCAFile: "$STATE/pki/ca.crt"}, anonymous: {enabled: false}}
tlsCertFile: "$STATE/pki/$NODE.crt"
tlsPrivateKeyFile: "$STATE/pki/$NODE.key"
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
protectKernelDefaults: true
oomScoreAdj: 0
maxOpenFiles: $(ulimit -Hn)
evictionHard: {memory.available: 0%, nodefs.available: 0%, nodefs.inodesFree: 0%, imagefs.available: 0%, imagefs.inodesFree: 0%}
imageGCHighThresholdPercent: 100
imageGCLowThresholdPercent: 99
makeIPTablesUtilChains: false
resolvConf: ""
clusterDomain: cluster.local
clusterDNS: [$HUB_IP]
volumePluginDir: /var/lib/kubelet/volumeplugins
YAML

cat >"$FOLDER/proxy.yaml" <<YAML
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: "$STATE/proxy.conf"}
mode: nftables
clusterCIDR: 10.244.0.0/16
oomScoreAdj: 0
conntrack: {maxPerCore: 0, min: 0, tcpEstablishedTimeout: 0s, tcpCloseWaitTimeout: 0s}
YAML

# Lending the software here, not by hostPath, keeps manifests as they are on a real cluster.
# ctr prints the default container only while a daemon is there to connect to.
containerd -c /dev/null >/dev/null 2>&1 &
retry 60 ctr version
ctr oci spec | /usr/bin/python3 -c '
import json, sys
spec = json.load(sys.stdin)
del spec["process"]["rlimits"]
for source, target in (("/usr", "/host/usr"), (sys.argv[1], sys.argv[1])):
    spec["mounts"].append(dict(source=source, destination=target, type="bind", options=["rbind", "ro"]))
print(json.dumps(spec))' "$RUNTIME" >"$FOLDER/container.json"
kill $!
wait $! || true

containerd -c "$FOLDER/containerd.toml" >"$STATE/log/containerd$1.log" 2>&1 &
retry 60 ctr version
for image in "$STATE"/images/*.tar; do ctr -n k8s.io images import "$image"; done
kubelet --config "$FOLDER/kubelet.yaml" --kubeconfig "$STATE/$NODE.conf" --node-ip "$ADDRESS" \
  >"$STATE/log/kubelet$1.log" 2>&1 &
kube-proxy --config "$FOLDER/proxy.yaml" >"$STATE/log/proxy$1.log" 2>&1 &
wait
