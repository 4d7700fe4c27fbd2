{{- include "pilothouse.resolve" . -}}
{{- $run := .Values.resolved.run -}}
{{- /* What starts each JobSet of a chain when the one before has completed, and its rights. */ -}}
{{- if and .Values.resolved.pod.chained (not $run.embedded) -}}
{{- $name := print $run.name "-controller" }}{{ $given := .Values.controller | default dict -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "pilothouse.metadata" (list . "-chain") | nindent 2 }}
---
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
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], resourceNames: {{ toJson .Values.resolved.pod.jobSets }}, verbs: [get, patch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $run.name }}-chain], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "pilothouse.metadata" (list . "-controller") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $run.namespace }}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "pilothouse.metadata" (list . "-controller") | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/instance: {{ quote $run.name }}, app.kubernetes.io/component: controller}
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
          image: {{ $given.image | default "python:3.12-slim" | quote }}
          command: [python3, -B, -u, -m, pilothouse_pod.stages.controller]
          args: [{{ quote $run.namespace }}, {{ quote $run.name }}]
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
              {{- range $folder, $file := dict "stages" "controller.py" "records" "chain.py" }}
              - configMap:
                  name: {{ $run.name }}-runtime-{{ $folder }}
                  items: [{key: pilothouse_pod.{{ $folder }}.{{ $file }}, path: pilothouse_pod/{{ $folder }}/{{ $file }}}]
              {{- end }}
{{- end }}
