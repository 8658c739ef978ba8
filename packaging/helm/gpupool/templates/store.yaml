# The store keeps the bundles while the daemon is away. It has a pod of its own, so that it also outlives a rollout.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ printf "%s-store" (include "gpupool.name" .) | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gpupool.labels" (list . "store") | nindent 4 }}
spec:
  # Bundles end if the store and the daemon are away together, so an upgrade must not replace both.
  updateStrategy:
    type: OnDelete
  selector:
    matchLabels:
      {{- include "gpupool.labels" (list . "store") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpupool.labels" (list . "store") | nindent 8 }}
    spec:
      {{- include "gpupool.pod" . | nindent 6 }}
      containers:
        # It has no liveness probe, since a wrong verdict while the daemon is away would end every bundle.
        - name: store
          {{- include "gpupool.image" . | nindent 10 }}
          command: [gpupoold, --serve-store, /run/gpupool/store.sock]
          securityContext:
            {{- include "gpupool.unprivileged" . | nindent 12 }}
          resources: {{ toJson .Values.resources.store }}
          volumeMounts:
            - {name: sockets, mountPath: /run/gpupool}
