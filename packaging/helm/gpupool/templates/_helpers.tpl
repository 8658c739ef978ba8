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
{{- if regexMatch `:[\w.-]+$` $repository }}
{{- fail (printf "image.repository %q ends in a tag; give that as image.tag" $repository) }}
{{- end -}}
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
