apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "gpupool.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gpupool.labels" (list . "daemon") | nindent 4 }}
spec:
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: {{ toJson .Values.maxUnavailable }}
      # A node has one daemon at a time.
      maxSurge: 0
  selector:
    matchLabels:
      {{- include "gpupool.labels" (list . "daemon") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpupool.labels" (list . "daemon") | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: daemon
        {{- if and .Values.metrics.enabled .Values.metrics.annotations }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ .Values.metrics.port | quote }}
        {{- end }}
    spec:
      # The daemon has to see its clients' processes.
      hostPID: true
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ toJson . }}
      {{- end }}
      {{- include "gpupool.pod" . | nindent 6 }}
        - name: config
          configMap: {name: {{ include "gpupool.name" . | quote }}}
      containers:
        - name: daemon
          {{- include "gpupool.image" . | nindent 10 }}
          command: [gpupoold, --config, /etc/gpupool/gpupool.conf, --watch-config, --store, /run/gpupool/store.sock]
          # It gets every GPU from the runtime, and leaves all of nvidia.com/gpu to other pods.
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
          securityContext:
            {{- include "gpupool.unprivileged" . | nindent 12 }}
          resources: {{ toJson .Values.resources.daemon }}
          volumeMounts:
            - {name: sockets, mountPath: /run/gpupool}
            - {name: config, mountPath: /etc/gpupool, readOnly: true}
          # The store keeps the socket open, so only an answer shows that the daemon runs.
          startupProbe:
            exec: {command: [gpupoolctl, stats]}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          readinessProbe:
            exec: {command: [gpupoolctl, stats]}
            periodSeconds: 10
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: [gpupoolctl, stats]}
            periodSeconds: 10
            timeoutSeconds: 10
        {{- if .Values.metrics.enabled }}
        # It faces the network, so it is another user: the daemon's observer, who may list all and change nothing.
        - name: exporter
          {{- include "gpupool.image" . | nindent 10 }}
          command: [gpupool-exporter, --listen, "[$(POD_IP)]:{{ .Values.metrics.port }}"]
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          securityContext:
            runAsUser: {{ add1 .Values.uid }}
            {{- include "gpupool.unprivileged" . | nindent 12 }}
          resources: {{ toJson .Values.resources.exporter }}
          volumeMounts:
            - {name: sockets, mountPath: /run/gpupool, readOnly: true}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
        {{- end }}
