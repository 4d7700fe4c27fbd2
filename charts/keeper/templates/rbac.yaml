{{- /* It reads everybody's pods and Workloads to know whether a spare is free. policy.yaml narrows what it may write. */ -}}
{{- define "keeper.clusterRules" }}
- {apiGroups: [""], resources: [nodes, pods], verbs: [list, watch]}
- {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list, watch]}
{{- if not .Values.dryRun }}
- {apiGroups: [""], resources: [nodes], verbs: [patch]}
{{- end }}
{{- end -}}

{{- define "keeper.eventRules" }}
- {apiGroups: [""], resources: [events], verbs: [create]}
{{- end -}}

{{- define "keeper.runRules" }}
{{- include "keeper.eventRules" . }}
{{- if .Values.notify.webhookSecret }}
- {apiGroups: [""], resources: [pods/log], verbs: [get]}
{{- end }}
{{- if not .Values.dryRun }}
- {apiGroups: [""], resources: [pods], verbs: [delete]}
- {apiGroups: [""], resources: [pods/status], verbs: [patch]}
- {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [patch, delete]}
{{- end }}
{{- end -}}

{{- include "keeper.grant" (list . "" "" (include "keeper.clusterRules" .)) }}
{{- /* Kubernetes keeps the Events of nodes in the default namespace. */}}
{{- include "keeper.grant" (list . "-node-events" "default" (include "keeper.eventRules" .)) }}
{{- range .Values.namespaces | default (list "") }}
{{- include "keeper.grant" (list $ "-runs" . (include "keeper.runRules" $)) }}
{{- end }}
