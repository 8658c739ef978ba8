# Pod Security forbids a hostPath in a pod, but not a claim. Each volume here is the folder of one tenant's socket, on
# whichever node the pod runs, and only the claim in one namespace can bind it.
{{- range $tenant, $settings := .Values.tenants }}
{{- range $namespace := $settings.namespaces }}
{{- $volume := printf "%s.%s.%s" (include "gpupool.name" $) $tenant $namespace }}
---
apiVersion: v1
kind: PersistentVolume
metadata:
  name: {{ quote $volume }}
  labels:
    {{- include "gpupool.labels" (list $ "tenant") | nindent 4 }}
spec:
  # The daemon makes the folder. Until then the pod waits.
  hostPath:
    path: {{ printf "%s/%s/gpupool.sock.d/mount" $.Values.hostPath $tenant | toJson }}
    type: Directory
  claimRef: {namespace: {{ quote $namespace }}, name: gpupool-{{ $tenant }}}
  accessModes: [ReadOnlyMany]
  capacity: {storage: 1Ki}
  persistentVolumeReclaimPolicy: Retain
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: gpupool-{{ $tenant }}
  namespace: {{ quote $namespace }}
  labels:
    {{- include "gpupool.labels" (list $ "tenant") | nindent 4 }}
spec:
  volumeName: {{ quote $volume }}
  storageClassName: ""
  accessModes: [ReadOnlyMany]
  resources:
    requests: {storage: 1Ki}
{{- end }}
{{- end }}
