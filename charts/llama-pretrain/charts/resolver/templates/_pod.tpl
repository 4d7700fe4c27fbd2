{{/* The pod template of one stage. Takes (list ROOT STAGE). Only the training stage needs the GPU network. */}}
{{- define "pilothouse.pod" -}}
{{- $root := first . }}{{ $stage := last . -}}
{{- $values := $root.Values }}{{ $workload := $values.workload -}}
{{- $run := $values.resolved.run }}{{ $pod := $values.resolved.pod -}}
{{- $hostNetwork := and $stage.trains (eq $run.network.mode "host") -}}
{{- $plugin := and $stage.trains $run.network.plugin | empty | ternary dict $pod.plugin -}}
{{- $installs := and $plugin $run.network.pluginImage -}}
{{- /* A claim may be for a bucket, as Cluster Toolkit's are, and then needs the sidecar too. */ -}}
{{- $buckets := false }}{{ range $pod.mounts }}{{ if or .bucket (and .claim (ne (toString $values.volumes.gcsVolumes) "false")) }}{{ $buckets = true }}{{ end }}{{ end -}}
{{- $claims := dict -}}
{{- if and $stage.trains $pod.computeDomain }}{{ $_ := set $claims "compute-domain-channel" (print $run.name "-channel") }}{{ end -}}
{{- if and $stage.trains (eq $run.network.mode "dra") }}{{ $_ := set $claims "rdma" (print $run.name "-rdma") }}{{ end -}}
{{- /* With its FailureRecoveryPolicy gate on, Kueue frees a pod on a dead node. The keeper does so sooner. */ -}}
{{- $notes := dict "kubectl.kubernetes.io/default-container" "workload" "kueue.x-k8s.io/safe-to-forcefully-delete" "true" -}}
{{- range $sidecar, $wanted := dict "gke-gcsfuse" $buckets "gke-parallelstore" $values.volumes.psVolumes }}{{ if $wanted -}}
  {{- /* "0" lifts a limit. With the defaults the sidecar is killed or evicted during a large save. */ -}}
  {{- range $key, $value := dict "volumes" "true" "cpu-limit" "0" "memory-limit" "0" "ephemeral-storage-limit" "0" }}{{ $_ := set $notes (print $sidecar "/" $key) $value }}{{ end -}}
{{- end }}{{ end -}}
{{- if $stage.trains -}}
  {{- $_ := merge $notes ($run.topology | default dict) -}}
  {{- with $pod.interfaces }}{{ $_ := merge $notes (dict "networking.gke.io/default-interface" "eth0" "networking.gke.io/interfaces" (toJson .)) }}{{ end -}}
{{- end -}}
{{- if and $plugin.daemon (not $pod.privileged) -}}
  {{- $devices := "" }}{{ range $plugin.daemonDevices }}{{ $devices = print $devices "- path: /dev/" . "\n" }}{{ end -}}
  {{- $_ := set $notes (print "devices.gke.io/container." $plugin.daemon.name) $devices -}}
{{- end -}}
{{- $place := empty $stage.gpusPerNode | ternary $pod.onCpus $pod.onGpus -}}
{{- $serves := and $stage.trains $run.metricsPort -}}
metadata:
  {{- include "pilothouse.marked" (list $root dict $notes) | nindent 2 }}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: {{ $run.resilience.graceS }}
  enableServiceLinks: false
  {{- if $hostNetwork }}
  hostNetwork: true
  {{- end }}
  {{- if or $hostNetwork $pod.dnsConfig.nameservers }}
  dnsPolicy: {{ empty $pod.dnsConfig.nameservers | ternary "ClusterFirstWithHostNet" "None" }}
  {{- end }}
  {{- if $values.network.hostIPC }}
  hostIPC: true
  {{- end }}
  {{- range $field, $value := dict "serviceAccountName" $workload.serviceAccountName "priorityClassName" $workload.priorityClassName "nodeSelector" $place.nodeSelector "affinity" $place.affinity "dnsConfig" $pod.dnsConfig }}
  {{- with $value }}{{ dict $field . | toYaml | nindent 2 }}{{ end }}
  {{- end }}
  {{- with include "pilothouse.pullSecrets" $root }}{{ trim . | nindent 2 }}{{ end }}
  tolerations:
    {{- include "pilothouse.tolerations" $root | nindent 4 }}
  {{- with $claims }}
  resourceClaims:
    {{- range $name, $template := . }}
    - name: {{ $name }}
      resourceClaimTemplateName: {{ quote $template }}
    {{- end }}
  {{- end }}
  {{- if or $installs $plugin.daemon }}
  initContainers:
    {{- if $installs }}
    - name: nccl-plugin-installer
      image: {{ quote $run.network.pluginImage }}
      command: [/bin/sh, -ec, "{{ $plugin.install }}; cp -R {{ $plugin.installed }}/. /target/{{ $plugin.volume }}"]
      volumeMounts:
        - {name: {{ $plugin.volume }}, mountPath: /target/{{ $plugin.volume }}}
    {{- end }}
    {{- with $plugin.daemon }}{{ list . | toYaml | nindent 4 }}{{ end }}
  {{- end }}
  containers:
    - name: workload
      image: {{ quote $run.image }}
      command: [python3, /workload/runtime/pilothouse_pod, supervise]
      {{- /* A SIGTERM in the container's first moments is lost, so the supervisor also looks for this file. */}}
      lifecycle: {preStop: {exec: {command: [sh, -c, ": > /workload/scratch/stopping"]}}}
      terminationMessagePolicy: FallbackToLogsOnError
      env:
        {{- include "pilothouse.env" . | include "pilothouse.escaped" | trim | nindent 8 }}
      {{- if or $hostNetwork $serves }}
      ports:
        {{- if $hostNetwork }}
        {{- /* Declared so that a second run on the node waits, and does not join this one's rendezvous. */}}
        - {name: rendezvous, containerPort: {{ $values.network.masterPort | default 6002 | int }}}
        {{- end }}
        {{- if $serves }}
        - {name: metrics, containerPort: {{ $run.metricsPort }}}
        {{- end }}
      {{- end }}
      {{- if and $stage.trains (ne $run.platform.name "local") }}
      securityContext:
        {{- if $pod.privileged }}
        privileged: true
        {{- else }}
        capabilities: {add: [IPC_LOCK, SYS_NICE]}
        {{- end }}
      {{- end }}
      {{- $resources := $workload.resources | default dict | deepCopy }}
      {{- /* This keeps the data stage off a node that is too small for it. */}}
      {{- if and (eq $stage.name "data") (not $resources) (not $pod.allQueued) }}{{ $resources = dict "requests" (dict "cpu" 1 "memory" "8Gi") }}{{ end }}
      {{- /* Even 0 counts, should the namespace have a default queue: Kueue never admits a pod set that names no covered resource. */}}
      {{- if ne $run.platform.name "local" }}
        {{- $_ := set $resources "limits" (set ($resources.limits | default dict) "nvidia.com/gpu" $stage.gpusPerNode) }}
      {{- end }}
      {{- range $name, $_ := $claims }}
        {{- $_ := set $resources "claims" (append ($resources.claims | default list) (dict "name" $name)) }}
      {{- end }}
      resources:
        {{- toYaml $resources | nindent 8 }}
      volumeMounts:
        - {name: runtime, mountPath: /workload/runtime}
        - {name: run, mountPath: /workload/run}
        - {name: launcher, mountPath: /workload/launcher}
        - {name: scratch, mountPath: /workload/scratch}
        - {name: shared-memory, mountPath: /dev/shm}
        {{- if $installs }}
        - {name: {{ $plugin.volume }}, mountPath: {{ $plugin.folder }}}
        {{- end }}
        {{- with $plugin.volumeMounts }}{{ toYaml . | nindent 8 }}{{ end }}
        {{- if $pod.configFiles }}
        - {name: config, mountPath: {{ toJson $pod.configPath }}}
        {{- end }}
        {{- range $pod.mounts }}
        - {name: {{ .name }}, mountPath: {{ toJson .path }}{{ if .readOnly }}, readOnly: true{{ end }}}
        {{- end }}
    {{- range $name, $image := dict "gke-gcsfuse-sidecar" (and $buckets $workload.gcsSidecarImage) "gke-parallelstore-sidecar" (and $values.volumes.psVolumes $workload.psSidecarImage) }}{{ if $image }}
    - name: {{ $name }}
      image: {{ quote $image }}
    {{- end }}{{ end }}
  volumes:
    - name: runtime
      projected:
        sources:
          {{- range $suffix, $paths := include "pilothouse.runtimeFiles" $root | fromJson }}
          - configMap:
              name: {{ $root.Programme | default $run.name }}{{ $suffix }}
              {{- /* On one line: gzip looks back 32 KiB, so Helm stores a shorter JobSet's twin almost for nothing. */}}
              items: [{{ range $index, $path := $paths }}{{ if $index }}, {{ end }}{key: {{ base $path }}, path: {{ $path }}}{{ end }}]
          {{- end }}
          {{- with $pod.secretFiles.plugin }}
          - {{ toJson . }}
          {{- end }}
          {{- if $pod.secretFiles.values }}
          - {{ toJson $pod.secretFiles.values }}
          {{- else if $pod.recipe }}
          - configMap: {name: {{ $run.name }}-values, items: [{key: values.json, path: values.json}]}
          {{- end }}
          {{- if not $run.embedded }}
          {{- /* Kubernetes tells no pod its image's digest, so the keeper copies it to this annotation. */}}
          - downwardAPI: {items: [{path: image-id, fieldRef: {fieldPath: "metadata.annotations['pilothouse/image-id']"}}]}
          - configMap: {name: {{ $run.name }}-pause, optional: true}
          {{- end }}
    - {name: run, configMap: {name: {{ $run.name }}-run}}
    {{- with $pod.secretFiles.launcher }}
    - {name: launcher, projected: {sources: [{{ toJson . }}]}}
    {{- else }}
    - {name: launcher, configMap: {name: {{ $run.name }}-launcher}}
    {{- end }}
    - {name: scratch, emptyDir: {}}
    - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: {{ $values.volumes.sharedMemorySize | default "250Gi" | quote }}}}
    {{- if $installs }}
    - {name: {{ $plugin.volume }}, emptyDir: {}}
    {{- end }}
    {{- range $name, $path := $plugin.hostPaths }}
    - {name: {{ $name }}, hostPath: {path: {{ $path }}}}
    {{- end }}
    {{- if $pod.secretFiles.config }}
    - {name: config, projected: {sources: [{{ toJson $pod.secretFiles.config }}]}}
    {{- else if $pod.configFiles }}
    - {name: config, configMap: {name: {{ $run.name }}-config}}
    {{- end }}
    {{- with include "pilothouse.mountVolumes" (list $root $hostNetwork) }}{{ trim . | nindent 4 }}{{ end }}
{{- end -}}

{{- define "pilothouse.tolerations" -}}
- {key: nvidia.com/gpu, operator: Exists}
{{- if eq (toString .Values.resolved.run.platform.arch) "arm64" }}
- {key: kubernetes.io/arch, operator: Equal, value: arm64, effect: NoSchedule}
{{- end }}
{{- range .Values.resolved.pod.capacity.taints }}
- {key: {{ . }}, operator: Exists}
{{- end }}
{{- with concat (.Values.site.tolerations | default list) (.Values.tolerations | default list) | uniq }}{{ toYaml . | nindent 0 }}{{ end }}
{{- end -}}

{{- define "pilothouse.pullSecrets" -}}
{{- with include "pilothouse.words" .Values.workload.imagePullSecrets | fromJsonArray }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end -}}
