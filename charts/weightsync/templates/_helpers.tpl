{{- define "weightsync.name" -}}
{{- contains "weightsync" .Release.Name | ternary .Release.Name (printf "%s-weightsync" .Release.Name) | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "weightsync.selector" -}}
app.kubernetes.io/name: weightsync
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "weightsync.labels" -}}
{{ include "weightsync.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{- define "weightsync.metadata" -}}
name: {{ include "weightsync.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "weightsync.labels" . | nindent 2 }}
{{- end -}}
