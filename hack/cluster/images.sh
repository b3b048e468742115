#!/bin/bash
# Makes the cluster's images with tar alone. They are a few links and an environment: node.sh lends
# every container the host's /usr and the lab's runtime folder, read-only.
set -euo pipefail
. "$(dirname "$0")/env.sh"
mkdir -p "$STATE/images"
cd "$(mktemp -d)"

mkdir -p root/{etc,tmp,busybox}
chmod 1777 root/tmp
cp "$DEBS/bin/busybox" root/busybox/
for applet in sh sleep; do ln -s busybox root/busybox/$applet; done
ln -s host/usr root/usr
for folder in bin sbin lib lib64; do ln -s usr/$folder root/$folder; done
ln -s "$RUNTIME/models" root/models
echo root:x:0:0::/tmp:/bin/sh >root/etc/passwd
tar -C root --owner=0 --group=0 -cf layer.tar .

# image NAME ENTRYPOINT [VARIABLE=VALUE...]
image() {
  /usr/bin/python3 - "$@" <<'PYTHON'
import hashlib, json, platform, sys
name, entrypoint, *environment = sys.argv[1:]
layer = hashlib.sha256(open("layer.tar", "rb").read()).hexdigest()
json.dump({
    "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()], "os": "linux",
    "config": {"Entrypoint": entrypoint.split(), "Env": environment},
    "rootfs": {"type": "layers", "diff_ids": [f"sha256:{layer}"]},
}, open("config.json", "w"))
json.dump([{"Config": "config.json", "RepoTags": [f"localhost/{name}"], "Layers": ["layer.tar"]}],
          open("manifest.json", "w"))
PYTHON
  tar -cf "$STATE/images/${1/:/-}.tar" config.json manifest.json layer.tar
}

mapfile -t cpu < <(grep -v '^#' "$HACK/engines/cpu.env")
cpu+=(NCCL_SOCKET_IFNAME=eth0 GLOO_SOCKET_IFNAME=eth0
  {VLLM_NCCL_SO_PATH,WEIGHTSYNC_NCCL_LIBRARY}="$RUNTIME/nccl/libnccl-cpu.so")

image pause:lab "/busybox/sleep 2147483647"
image vllm:lab "vllm serve" "${cpu[@]}" "PATH=$RUNTIME/vllm/bin:/usr/bin"
image trainer:lab python3 "${cpu[@]}" "PATH=$RUNTIME/vllm/bin:/usr/bin"
image publisher:lab python3 "${cpu[@]}" "PATH=$RUNTIME/vllm/bin:/usr/bin" "PYTHONPATH=$RUNTIME/trainer"
image sglang:lab "python3 -m sglang.launch_server" "${cpu[@]}" "PATH=$RUNTIME/sglang/1.0.1/bin:/usr/bin"
image swift:lab "swift rollout" "${cpu[@]}" "PATH=$RUNTIME/swift/bin:/usr/bin"
image double:lab "python3 -m double" "${cpu[@]}" "PYTHONPATH=$RUNTIME" "PATH=$RUNTIME/from-wheel/bin:/usr/bin"
image weightsync:wheel weightsync "PATH=$RUNTIME/operator/bin:/usr/bin"
image weightsync:git weightsync "PATH=$RUNTIME/from-git/bin:/usr/bin"
