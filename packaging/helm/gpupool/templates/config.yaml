apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpupool.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gpupool.labels" (list . "daemon") | nindent 4 }}
data:
  gpupool.conf: |
    {{- include "gpupool.conf" . | trim | nindent 4 }}
