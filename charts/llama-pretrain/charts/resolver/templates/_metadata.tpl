{{/* Labels and annotations: the user's, and those that every object has. Takes (list ROOT LABELS ANNOTATIONS) for more. */}}
{{- define "pilothouse.marked" -}}
{{- $root := first . }}{{ $pod := $root.Values.resolved.pod -}}
{{- $ours := dict "app.kubernetes.io/name" $root.Chart.Name "app.kubernetes.io/instance" $root.Release.Name "app.kubernetes.io/part-of" "pilothouse" "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{- range $key, $value := pick $root "Programme" "Phase" }}{{ $_ := set $ours (print "pilothouse/" (lower $key)) $value }}{{ end -}}
labels:
  {{- merge $ours (index . 1) $pod.labels | toYaml | nindent 2 }}
{{- with merge dict $pod.annotations (index . 2) }}
annotations:
  {{- range $key, $value := . }}
  {{ quote $key }}: {{ toJson $value | include "pilothouse.escaped" }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* Takes (list ROOT NAME_SUFFIX), and perhaps LABELS and ANNOTATIONS. */}}
{{- define "pilothouse.metadata" -}}
{{- $root := first . -}}
name: {{ print $root.Release.Name (index . 1) | quote }}
namespace: {{ $root.Release.Namespace | quote }}
{{ include "pilothouse.marked" (concat (list $root) (slice . 2) (list dict dict)) }}
{{- end -}}
