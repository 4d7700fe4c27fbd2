{{- $shared := dict }}{{ include "pilothouse.sharedRoot" (list . $shared) -}}
{{- $runs := list }}{{ $jobSets := list }}{{ $chains := list }}{{ $scored := dict "runs" list "jobs" list "pods" list -}}
{{- range .Values.phaseRoots | default (list .) -}}
  {{- $runs = append $runs .Release.Name }}{{ $chains = append $chains (print .Release.Name "-chain") }}{{ $jobSets = concat $jobSets .Values.resolved.pod.jobSets -}}
  {{- if include "pilothouse.isEvaluated" . -}}
    {{- $chains = append $chains (print .Release.Name "-evaluator") }}{{ $run := .Release.Name -}}
    {{- range $key, $suffix := dict "runs" "" "jobs" "-evaluation" "pods" "-backlog" }}{{ $_ := set $scored $key (append (get $scored $key) (print $run $suffix)) }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- /* What starts each JobSet of a chain when the one before has completed, and the pods that score, and its rights. */ -}}
{{- with and (or $shared.root.Values.resolved.pod.chained $scored.runs) (not $shared.root.Values.resolved.run.embedded) $shared.root -}}
{{- $name := print .Release.Name "-controller" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "pilothouse.metadata" (list . "-controller") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "pilothouse.metadata" (list . "-controller") | nindent 2 }}
rules:
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], resourceNames: {{ toJson $jobSets }}, verbs: [get, patch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: {{ toJson $chains }}, verbs: [get, patch]}
  {{- if $scored.runs }}
  {{- /* It creates them by server-side apply, which unlike a POST can be limited to a name. */}}
  - {apiGroups: [batch], resources: [jobs], resourceNames: {{ toJson $scored.jobs }}, verbs: [get, create, patch, delete]}
  - {apiGroups: [""], resources: [pods], resourceNames: {{ toJson $scored.pods }}, verbs: [get, create, patch, delete]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "pilothouse.metadata" (list . "-controller") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "pilothouse.metadata" (list . "-controller") | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/instance: {{ quote .Release.Name }}, app.kubernetes.io/component: controller}
  template:
    metadata:
      {{- include "pilothouse.marked" (list . (dict "app.kubernetes.io/component" "controller") dict) | nindent 6 }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      terminationGracePeriodSeconds: 1
      securityContext: {runAsNonRoot: true, runAsUser: 65534, runAsGroup: 65534, seccompProfile: {type: RuntimeDefault}}
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution: [{{ include "pilothouse.withoutGpus" . }}]
      {{- with include "pilothouse.pullSecrets" . }}{{ trim . | nindent 6 }}{{ end }}
      tolerations:
        {{- /* If its node dies, it is replaced after 30 s and not 5 minutes. */}}
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        {{- include "pilothouse.tolerations" . | nindent 8 }}
      containers:
        - name: controller
          image: {{ include "pilothouse.smallImage" . | quote }}
          command: [python3, -B, -u, -m, pilothouse_pod.stages.controller]
          args: {{ prepend $runs .Release.Namespace | toJson }}
          {{- with $scored.runs }}
          env:
            - {name: PILOTHOUSE_EVALUATED, value: {{ join "," . | quote }}}
            {{- /* Optional, since the stages must start even if nobody can be told. */}}
            {{- with dig "PILOTHOUSE_WEBHOOK_URL" "valueFrom" "secretKeyRef" nil $shared.root.Values.resolved.pod.env }}
            - {name: PILOTHOUSE_WEBHOOK_URL, valueFrom: {secretKeyRef: {{ set (deepCopy .) "optional" true | toJson }}}}
            {{- end }}
          {{- end }}
          workingDir: /program
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          {{- if .Values.resolved.pod.allQueued }}
          resources: {limits: {nvidia.com/gpu: 0}}
          {{- else }}
          resources: {requests: {cpu: 10m, memory: 32Mi}, limits: {cpu: 200m, memory: 128Mi}}
          {{- end }}
          volumeMounts:
            - {name: program, mountPath: /program, readOnly: true}
      volumes:
        - name: program
          projected:
            sources:
              {{- range $folder, $modules := dict "stages" "controller controller_api evaluator" "records" "backlog chain credentials redaction" "telemetry" "webhook" }}
              - configMap:
                  name: {{ $.Release.Name }}-runtime-{{ $folder }}
                  items:
                    {{- range splitList " " $modules }}
                    - {key: {{ . }}.py, path: pilothouse_pod/{{ $folder }}/{{ . }}.py}
                    {{- end }}
              {{- end }}
{{- end }}
