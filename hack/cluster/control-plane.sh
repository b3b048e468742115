#!/bin/bash
# Makes the cluster's keys, and starts etcd, the API server, the controllers, the scheduler and DNS.
set -euo pipefail
. "$(dirname "$0")/env.sh"
PKI=$STATE/pki
mkdir -m 700 "$PKI"
cd "$PKI"

new_key() { openssl ecparam -name prime256v1 -genkey -noout -out "$1.key"; }

# certificate NAME SUBJECT [ALTERNATIVE_NAMES]
certificate() {
  new_key "$1"
  openssl req -x509 -new -key "$1.key" -subj "$2" -CA ca.crt -CAkey ca.key -days 30 -out "$1.crt" \
    -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth \
    ${3:+-addext "subjectAltName=$3"}
}

kubeconfig() {
  certificate "$@"
  install -m 600 /dev/stdin "$STATE/$1.conf" <<YAML
apiVersion: v1
kind: Config
current-context: lab
clusters: [{name: lab, cluster: {server: "https://$HUB_IP:6443", certificate-authority: "$PKI/ca.crt"}}]
users: [{name: $1, user: {client-certificate: "$PKI/$1.crt", client-key: "$PKI/$1.key"}}]
contexts: [{name: lab, context: {cluster: lab, user: $1, namespace: default}}]
YAML
}

start() { "$@" >"$STATE/log/$1.log" 2>&1 </dev/null & }

new_key ca
openssl req -x509 -new -key ca.key -subj /CN=lab -days 30 -out ca.crt \
  -addext keyUsage=critical,keyCertSign,digitalSignature
certificate api /CN=kube-apiserver IP:$HUB_IP,IP:10.96.0.1,DNS:kubernetes.default.svc
kubeconfig admin /O=system:masters/CN=admin
kubeconfig controllers /CN=system:kube-controller-manager
kubeconfig scheduler /CN=system:kube-scheduler
kubeconfig proxy /CN=system:kube-proxy
for node in 1 2; do
  kubeconfig node$node /O=system:nodes/CN=system:node:node$node IP:10.200.0.1$node
done
new_key accounts
openssl ec -in accounts.key -pubout -out accounts.pub 2>/dev/null

start etcd --data-dir "$STATE/etcd" --logger zap
# With this etcd, the watch cache answers 504 to a watch that names no resourceVersion.
start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --watch-cache=false \
  --bind-address=$HUB_IP --advertise-address=$HUB_IP --service-cluster-ip-range=10.96.0.0/16 \
  --tls-cert-file=api.crt --tls-private-key-file=api.key --client-ca-file=ca.crt \
  --service-account-issuer=https://kubernetes.default.svc.cluster.local \
  --service-account-key-file=accounts.pub --service-account-signing-key-file=accounts.key \
  --authorization-mode=Node,RBAC \
  --enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement \
  --kubelet-client-certificate=admin.crt --kubelet-client-key=admin.key \
  --kubelet-certificate-authority=ca.crt --kubelet-preferred-address-types=InternalIP
retry 120 kubectl get --raw /readyz
start kube-controller-manager --kubeconfig="$STATE/controllers.conf" --secure-port=0 \
  --leader-elect=false --use-service-account-credentials --root-ca-file=ca.crt \
  --service-account-private-key-file=accounts.key --flex-volume-plugin-dir="$STATE/flex"
start kube-scheduler --kubeconfig="$STATE/scheduler.conf" --secure-port=0 --leader-elect=false

cat >"$STATE/Corefile" <<CONF
.:53 {
  bind $HUB_IP
  errors
  kubernetes cluster.local in-addr.arpa {
    kubeconfig "$STATE/admin.conf" lab
  }
}
CONF
start coredns -conf "$STATE/Corefile"
