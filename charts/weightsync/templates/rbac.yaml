apiVersion: v1
kind: ServiceAccount
metadata: {{- include "weightsync.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "weightsync.name" . }}
  labels: {{- include "weightsync.labels" . | nindent 4 }}
rules:
  # patch is for the finalizer. The operator never writes a spec.
  - {apiGroups: [weightsync.dev], resources: [weightsyncs], verbs: [get, list, watch, patch]}
  - {apiGroups: [weightsync.dev], resources: [weightsyncs/status], verbs: [update]}
  # The version label and the record; the readiness gate; the job; recovery.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  # For the zones of Relay pods.
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  # For apiKeySecretRef. The operator uses only Secrets that opt in, and can list none.
  - {apiGroups: [""], resources: [secrets], verbs: [get]}
  - {apiGroups: [apps], resources: [deployments], verbs: [get, list, create, patch, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "weightsync.name" . }}
  labels: {{- include "weightsync.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "weightsync.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "weightsync.name" . }}
    namespace: {{ .Release.Namespace | quote }}
