{{- define "gpupool.name" -}}
{{ contains "gpupool" .Release.Name | ternary .Release.Name (printf "%s-gpupool" .Release.Name) }}
{{- end }}

{{- /* Takes (list $ COMPONENT). No version is among them, so that a new chart alone replaces no pod. */}}
{{- define "gpupool.labels" -}}
app.kubernetes.io/name: gpupool
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "gpupool.image" -}}
{{- $repository := required "set image.repository to an image built from packaging/Containerfile" .Values.image.repository -}}
image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | toJson }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "gpupool.unprivileged" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
{{- end }}

{{- /* What the daemon's pod and the store's have in common. Either may start first. */}}
{{- define "gpupool.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
{{- range $key := list "priorityClassName" "nodeSelector" "affinity" "tolerations" "imagePullSecrets" }}
{{- with get $.Values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
securityContext:
  runAsUser: {{ int64 .Values.uid }}
  runAsGroup: {{ int64 .Values.uid }}
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
initContainers:
  # The kubelet makes the folder as root, and fsGroup does not apply to a hostPath.
  - name: folder
    {{- include "gpupool.image" . | nindent 4 }}
    command: [chown, "{{ int64 .Values.uid }}:{{ int64 .Values.uid }}", /run/gpupool]
    securityContext:
      runAsUser: 0
      runAsNonRoot: false
      {{- include "gpupool.unprivileged" . | nindent 6 }}
        add: [CHOWN]
    resources: {{ toJson .Values.resources.store }}
    volumeMounts:
      - {name: sockets, mountPath: /run/gpupool}
volumes:
  - name: sockets
    hostPath: {path: {{ toJson .Values.hostPath }}, type: DirectoryOrCreate}
{{- end }}

{{- /* Takes (list HEADING SETTINGS). Helm reads every number as a float, and would print a large one with an exponent. */}}
{{- define "gpupool.section" }}

[{{ first . }}]
{{- range $key, $value := omit (last .) "devices" "namespaces" }}
{{ $key }} = {{ kindIs "float64" $value | ternary (int64 $value) $value }}
{{- end }}
{{- range $device, $settings := (last .).devices }}
{{- include "gpupool.section" (list (printf "%s on %s" (first $) $device) $settings) }}
{{- end }}
{{- end }}

{{- define "gpupool.conf" -}}
{{- $observer := add1 .Values.uid -}}
# Made from the chart's values.
{{- include "gpupool.section" (list "daemon" .Values.daemon) }}
{{- if .Values.metrics.enabled }}
observer = {{ $observer }}
{{- include "gpupool.section" (list (printf "user %d" $observer) (dict "max_size" 0)) }}
{{- end }}
{{- range $device, $settings := .Values.devices }}
{{- include "gpupool.section" (list (printf "device %s" $device) $settings) }}
{{- end }}
{{- include "gpupool.section" (list "users" .Values.tenantDefaults) }}
{{- range $name, $settings := .Values.tenants }}
{{- include "gpupool.section" (list (printf "tenant %s" $name) $settings) }}
{{- end }}
{{ end }}
