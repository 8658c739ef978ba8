{{- if and .Values.metrics.enabled .Values.metrics.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "gpupool.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (include "gpupool.labels" (list . "daemon") | fromYaml) .Values.metrics.podMonitor.labels | toJson }}
spec:
  selector:
    matchLabels:
      {{- include "gpupool.labels" (list . "daemon") | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ toJson .Values.metrics.podMonitor.interval }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
