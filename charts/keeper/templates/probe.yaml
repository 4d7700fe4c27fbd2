{{- /* These have no pods until the keeper labels a node, so the keeper needs no right to create pods. */ -}}
{{- if include "keeper.probes" . }}
{{- range $gpus := .Values.probe.gpusPerNode }}
{{- /* Its name must differ from the keeper's own, which the Deployment and the PodMonitoring select. */}}
{{- $labels := dict "app.kubernetes.io/name" (printf "pilothouse-probe-%d" (int $gpus)) "app.kubernetes.io/component" "node-probe" "app.kubernetes.io/part-of" "pilothouse" }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "keeper.metadata" (list $ (printf "-probe-%d" (int $gpus)) $.Release.Namespace) | nindent 2 }}
spec:
  selector:
    matchLabels: {{ toJson $labels }}
  template:
    metadata:
      labels: {{ toJson $labels }}
    spec:
      nodeSelector: {pilothouse/probe: {{ int $gpus | quote }}}
      tolerations:
        - {operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 1
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      {{- with $.Values.imagePullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- /* A DaemonSet restarts a container that has ended, unless it is an init container that has succeeded. */}}
      initContainers:
        - name: probe
          image: {{ quote $.Values.probe.image }}
          command: [python3, -B, -u, /keeper/probe.py, {{ int $gpus | quote }}, /dev/termination-log]
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            limits: {nvidia.com/gpu: {{ int $gpus }}}
          volumeMounts:
            - {name: program, mountPath: /keeper, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
      containers:
        - name: idle
          image: {{ quote $.Values.probe.image }}
          command: [sleep, infinity]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        {{- include "keeper.programVolume" $ | nindent 8 }}
        - {name: shared-memory, emptyDir: {medium: Memory}}
{{- end }}
{{- end }}
