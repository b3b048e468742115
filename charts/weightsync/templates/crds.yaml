{{- /* A template, since Helm never upgrades what lies in a chart's crds folder. */ -}}
{{- if .Values.crds.enabled }}
{{- $files := .Files.Glob "files/crds/*.yaml" }}
{{- if not $files }}{{ fail "the chart has no CRD in files/crds" }}{{ end }}
{{- range $path, $_ := $files }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- $_ := set $crd.metadata "labels" (include "weightsync.labels" $ | fromYaml) }}
{{- if $.Values.crds.keep }}
{{- $_ := set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep") }}
{{- end }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
