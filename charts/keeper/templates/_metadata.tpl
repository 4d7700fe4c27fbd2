{{- define "keeper.selector" -}}
app.kubernetes.io/name: pilothouse-keeper
{{- end -}}

{{/* Takes (list ROOT NAME_SUFFIX NAMESPACE). The names are fixed, so that Helm refuses a second keeper. */}}
{{- define "keeper.metadata" -}}
name: pilothouse-keeper{{ index . 1 }}
{{- with last . }}
namespace: {{ quote . }}
{{- end }}
labels:
  {{- include "keeper.selector" . | nindent 2 }}
  app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{/* A role and its binding to the keeper. Takes (list ROOT NAME_SUFFIX NAMESPACE RULES); with no namespace, cluster-wide. */}}
{{- define "keeper.grant" -}}
{{- $kind := index . 2 | empty | ternary "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- include "keeper.metadata" (initial .) | nindent 2 }}
rules:
  {{- last . | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- include "keeper.metadata" (initial .) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: pilothouse-keeper{{ index . 1 }}}
subjects:
  - {kind: ServiceAccount, name: pilothouse-keeper, namespace: {{ (first .).Release.Namespace | quote }}}
{{- end -}}
