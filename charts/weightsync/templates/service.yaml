apiVersion: v1
kind: Service
metadata: {{- include "weightsync.metadata" . | nindent 2 }}
spec:
  selector: {{- include "weightsync.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}
