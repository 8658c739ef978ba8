{{- /* Makes gpupool.conf. A value that the daemon would refuse is refused here, where the user sees it. */}}

{{- /* Takes (list HEADING KEY TEXT). */}}
{{- define "gpupool.check" }}
{{- $key := index . 1 }}
{{- $text := last . }}
{{- $number := regexFind `^[0-9.]*` $text | float64 }}
{{- $problem := "" }}
{{- if has $key (list "max_size" "keep_free") }}
  {{- $unit := regexFind `[kmgt%]` (lower $text) }}
  {{- $bytes := mulf $number (get (dict "k" 0x400 "m" 0x100000 "g" 0x40000000 "t" 0x10000000000) $unit | default 1) }}
  {{- if not (regexMatch `(?i)^(unlimited|\d{1,15}(\.\d{1,6})? ?([kmgt]i?b?|%)?)$` $text) }}
    {{- $problem = "is not a size; write it like 500Mi, 24Gi, 25% or unlimited" }}
  {{- else if and (eq $unit "%") (gt $number 100.0) }}
    {{- $problem = "is more than 100%" }}
  {{- else if and (ne $unit "%") (gt $bytes 0.0) (lt $bytes 2097152.0) }}
    {{- $problem = "is less than 2Mi; give it a unit, as in 24Gi or 25%" }}
  {{- end }}
{{- else if has $key (list "idle_timeout" "switch_after") }}
  {{- if not (regexMatch `^\d{1,9}(\.\d{1,3})? ?(ms|s|m|min|h)?$` $text) }}
    {{- $problem = "is not a time; write it with one unit, like 500ms, 90s or 2m" }}
  {{- end }}
{{- else if hasPrefix "max_" $key }}
  {{- if or (not (regexMatch `^(unlimited|\d+)$` $text)) (gt $number 4294967295.0) }}
    {{- $problem = "is not a count; write a whole number up to 4294967295, or unlimited" }}
  {{- end }}
{{- end }}
{{- if $problem }}
  {{- fail (printf "%s of %s: %q %s" $key (first .) $text $problem) }}
{{- end }}
{{- end }}

{{- /* Takes (list HEADING SETTINGS). Helm would print a large number with an exponent, and toJson does not. */}}
{{- define "gpupool.section" }}

[{{ first . }}]
{{- range $key, $value := omit (last .) "devices" "namespaces" }}
{{- $text := kindIs "string" $value | ternary $value (toJson $value) }}
{{- include "gpupool.check" (list (first $) $key $text) }}
{{ $key }} = {{ $text }}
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
{{- if not (regexMatch "^[a-z]([a-z0-9-]{0,30}[a-z0-9])?$" $name) }}
{{- fail (printf "%q cannot be a tenant's name, since it also names a volume claim; use up to 32 of a-z, 0-9 and -, with a letter first and no - last" $name) }}
{{- end }}
{{- include "gpupool.section" (list (printf "tenant %s" $name) $settings) }}
{{- end }}
{{ end }}
