{{- $metrics := or .Values.metrics.enabled .Values.metrics.podMonitoring -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "keeper.metadata" (list . "" .Release.Namespace) | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "keeper.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "keeper.selector" . | nindent 8 }}
      annotations:
        checksum/program: {{ include "keeper.program" . | sha256sum }}
    spec:
      serviceAccountName: pilothouse-keeper
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      {{- range $field, $value := pick .Values "priorityClassName" "nodeSelector" }}
      {{- with $value }}{{ dict $field . | toYaml | nindent 6 }}{{ end }}
      {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      tolerations:
        {{- /* If its own node dies, it is replaced after 30 s and not 5 minutes. */}}
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
        {{- with .Values.tolerations }}{{ toYaml . | nindent 8 }}{{ end }}
      containers:
        - name: keeper
          image: {{ quote .Values.image }}
          command: [python3, -B, -u, -m, pilothouse_keeper]
          workingDir: /keeper
          args:
            - --dead-after-s={{ int .Values.deadAfterSeconds }}
            {{- range .Values.namespaces }}
            - --namespace={{ . }}
            {{- end }}
            {{- if not (kindIs "invalid" .Values.maxQuarantined) }}
            - --max-quarantined={{ int .Values.maxQuarantined }}
            {{- end }}
            {{- if .Values.dryRun }}
            - --dry-run
            {{- end }}
            {{- if include "keeper.probes" . }}
            - --probe-namespace={{ .Release.Namespace }}
            {{- end }}
            - --stuck-after-s={{ int .Values.notify.stuckAfterSeconds }}
            - --silent-after-s={{ int .Values.notify.silentAfterSeconds }}
            {{- if .Values.notify.webhookSecret }}
            - --webhook-file=/webhook/url
            {{- end }}
            {{- if $metrics }}
            - --metrics-port={{ int .Values.metrics.port }}
          ports:
            - {name: metrics, containerPort: {{ int .Values.metrics.port }}}
            {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: program, mountPath: /keeper, readOnly: true}
            {{- if .Values.notify.webhookSecret }}
            - {name: webhook, mountPath: /webhook, readOnly: true}
            {{- end }}
      volumes:
        {{- include "keeper.programVolume" . | nindent 8 }}
        {{- with .Values.notify.webhookSecret }}{{ $reference := splitn "/" 2 . }}
        {{- /* Optional, because nodes must be repaired even if no alert can be sent. */}}
        - name: webhook
          secret: {secretName: {{ quote $reference._0 }}, optional: true, items: [{key: {{ $reference._1 | default "url" | quote }}, path: url}]}
        {{- end }}
