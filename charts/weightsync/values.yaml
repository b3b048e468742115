image:
  # No image is published: build the Dockerfile, push it, and name it here.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

crds:
  # Install and upgrade the CRD with the chart.
  enabled: true
  # Keep the CRD, and so every WeightSync, when the chart is uninstalled.
  keep: true

resources:
  requests: {cpu: 100m, memory: 192Mi}
  limits: {memory: 1Gi}

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
