{{/* pod.env and run.userEnv: the user's variables and tokens, each name once, the strongest source last. */}}
{{- define "pilothouse.environment" -}}
{{- $workload := .values.workload -}}
{{- $derived := list "NNODES" "GPUS_PER_NODE" "WORLD_SIZE" "JOB_COMPLETION_INDEX" "MASTER_ADDR" "MASTER_PORT" -}}
{{- $entries := dict }}{{ $order := list -}}
{{- $named := dict "HF_TOKEN" (or $workload.hfToken $workload.hfTokenSecret) "WANDB_API_KEY" (or $workload.wandbKey $workload.wandbKeySecret) "PILOTHOUSE_WEBHOOK_URL" .values.notify.webhookSecret -}}
{{- $home := list (dict "name" "NEMO_HOME" "value" ($workload.nemoHome | default nil)) -}}
{{- range $source := list (list "site.ncclSettings" .values.site.ncclSettings) (list "site.envs" .values.site.envs) (list "workload.nemoHome" $home) (list "network.ncclSettings" .values.network.ncclSettings) (list "workload.envs" $workload.envs) -}}
  {{- range $i, $entry := last $source -}}
    {{- $entry = $entry | default dict -}}
    {{- $name := $entry.name | default "" | trim -}}
    {{- $hasValue := not (kindIs "invalid" $entry.value) -}}
    {{- if not (or $hasValue $entry.valueFrom) -}}
    {{- else if and (eq (first $source) "site.envs") (get $named $name) -}}
    {{- else if not $name -}}
      {{- include "pilothouse.refuse" (list $ "{}[{}] has a value and no name; --set replaces the whole list, so add --set {}[{}].name=NAME" (first $source) $i (first $source) $i) -}}
    {{- else if not (regexMatch "^[A-Za-z_][-._A-Za-z0-9]*$" $name) -}}
      {{- include "pilothouse.refuse" (list $ "{}[{}].name is not a variable name; use letters, digits and _, and put the value in .value" (first $source) $i) -}}
    {{- else if has $name $derived -}}
      {{- include "pilothouse.refuse" (list $ "{} sets {}, which the chart derives; use workload.gpus or network.masterPort" (first $source) $name) -}}
    {{- else if and $entry.value $entry.valueFrom -}}
      {{- include "pilothouse.refuse" (list $ "{} has both value and valueFrom for {}; keep one" (first $source) $name) -}}
    {{- else -}}
      {{- include "pilothouse.exactNumber" (list $ (print "the value of " $name) $entry.value) -}}
      {{- $_ := set $entries $name (empty $entry.valueFrom | ternary (dict "value" (include "pilothouse.text" $entry.value)) (pick $entry "valueFrom")) -}}
      {{- $order = append (without $order $name) $name -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- $_ := set .pod "secrets" dict -}}
{{- range $name, $key := dict "HF_TOKEN" "hfToken" "WANDB_API_KEY" "wandbKey" -}}
  {{- $literal := get $workload $key | include "pilothouse.text" | trim -}}
  {{- $secret := get $workload (print $key "Secret") -}}
  {{- if gt (list $literal $secret (get $entries $name) | compact | len) 1 -}}
    {{- include "pilothouse.refuse" (list $ "{} is given more than once; keep one of workload.{}Secret, workload.{} and workload.envs" $name $key $key) -}}
  {{- else if or $literal $secret -}}
    {{- if $literal -}}
      {{- $_ := set $.pod.secrets $name $literal }}{{ $secret = print $.run.name "-tokens/" $name -}}
    {{- end -}}
    {{- $reference := splitn "/" 2 $secret -}}
    {{- $_ := set $entries $name (dict "valueFrom" (dict "secretKeyRef" (dict "name" $reference._0 "key" ($reference._1 | default "token")))) -}}
    {{- $order = append $order $name -}}
  {{- end -}}
{{- end -}}
{{- /* Optional, because a run must start even if nobody can be told. */ -}}
{{- if and .values.notify.webhookSecret (not $entries.PILOTHOUSE_WEBHOOK_URL) -}}
  {{- $reference := splitn "/" 2 .values.notify.webhookSecret -}}
  {{- $_ := set $entries "PILOTHOUSE_WEBHOOK_URL" (dict "valueFrom" (dict "secretKeyRef" (dict "name" $reference._0 "key" ($reference._1 | default "url") "optional" true))) -}}
  {{- $order = append $order "PILOTHOUSE_WEBHOOK_URL" -}}
{{- end -}}
{{- if and (get .settings "wandb.project") (not (or $entries.WANDB_API_KEY $entries.WANDB_MODE .run.embedded)) -}}
  {{- include "pilothouse.refuse" (list . "training.wandb.project is set and there is no key; name a Secret in workload.wandbKeySecret") -}}
{{- end -}}
{{- $secrets := list -}}
{{- range $name, $entry := $entries }}{{ if dig "valueFrom" "secretKeyRef" nil $entry }}{{ $secrets = append $secrets $name }}{{ end }}{{ end -}}
{{- $_ := set .run "secretEnv" $secrets -}}
{{- $_ := set .pod "env" $entries -}}
{{- $_ := set .run "userEnv" $order -}}
{{- end -}}

{{/* The DNS name of a stage's pod 0. Takes (list ROOT STAGE). */}}
{{- define "pilothouse.firstPod" -}}
{{- $root := first . }}{{ $stage := last . -}}
{{- printf "%s-%s-0-0.%s.%s.svc.%s" $stage.jobset $stage.name $stage.jobset $root.Release.Namespace ($root.Values.network.clusterDomain | default "cluster.local") -}}
{{- end -}}

{{/* The container's env list. Takes (list ROOT STAGE). */}}
{{- define "pilothouse.env" -}}
{{- $root := first . }}{{ $stage := last . }}{{ $run := $root.Values.resolved.run }}{{ $user := $root.Values.resolved.pod.env -}}
{{- $first := include "pilothouse.firstPod" . }}{{ $domain := (splitn "." 2 $first)._1 -}}
{{- $fields := dict
  "JOB_COMPLETION_INDEX" "metadata.annotations['batch.kubernetes.io/job-completion-index']"
  "JOB_UUID" "metadata.labels['jobset.sigs.k8s.io/jobset-uid']"
  "NODE_NAME" "spec.nodeName"
  "PILOTHOUSE_POD_NAME" "metadata.name"
  "PILOTHOUSE_POD_UID" "metadata.uid"
  "PILOTHOUSE_JOB_UID" "metadata.labels['batch.kubernetes.io/controller-uid']"
  "PILOTHOUSE_RESTART_ATTEMPT" "metadata.labels['jobset.sigs.k8s.io/restart-attempt']" -}}
{{- $fixed := dict
  "NNODES" $stage.nodes "GPUS_PER_NODE" $stage.gpusPerNode "WORLD_SIZE" (mul $stage.nodes $stage.gpusPerNode)
  "MASTER_ADDR" $first "MASTER_PORT" ($root.Values.network.masterPort | default 6002 | int)
  "JOB_IDENTIFIER" $run.name "JOBSET_NAME" $stage.jobset "REPLICATED_JOB_NAME" $stage.name "JOB_ORCHESTRATOR" "gke"
  "RANK_0_FQDN" $first "HOSTNAME_PREFIX" (printf "%s-%s-" $stage.jobset $stage.name) "DOMAIN_NAME" $domain
  "ARTIFACT_DIR" (replace "$" "$$" $run.artifacts.folder)
  "PILOTHOUSE_STAGE" $stage.name
  "PILOTHOUSE_RUNTIME" "/workload/runtime/pilothouse_pod"
  "PILOTHOUSE_ALLOCATION_FILE" "/workload/run/allocation.json"
  "PILOTHOUSE_RUN_FILE" "/workload/scratch/run.json"
  "PILOTHOUSE_LAUNCHER" "/workload/launcher/launch-workload.sh"
  "PILOTHOUSE_SCRATCH_DIR" "/workload/scratch"
  "PILOTHOUSE_TERMINATION_LOG" "/dev/termination-log" -}}
{{- if and $stage.trains (not $run.embedded) -}}
  {{- $plugin := $root.Values.resolved.pod.plugin -}}
  {{- $_ := set $fixed "NCCL_PLUGIN_PATH" (list (print $plugin.folder "/lib64") "/usr/local/nvidia/lib64" | uniq | join ":") -}}
  {{- range $name, $value := merge (dict "NCCL_INIT_SCRIPT" $plugin.script) ($plugin.env | default dict) }}{{ $_ := set $fixed $name (replace "{}" $plugin.folder $value) }}{{ end -}}
{{- end -}}
{{- with $root.Values.volumes.ssdMountPath }}{{ $_ := set $fixed "SSD_MOUNT_PATH" (replace "$" "$$" .) }}{{ end -}}
{{- /* The controller writes this key when the stage's turn has come, so no container starts early. */ -}}
{{- if and $root.Values.resolved.pod.chained (not $run.embedded) (not (hasKey $user "JOB_UUID")) }}{{ $_ := unset $fields "JOB_UUID" }}
- name: JOB_UUID
  valueFrom: {configMapKeyRef: {name: {{ $run.name }}-chain, key: {{ $stage.name }}}}
{{- end }}
{{- range $name, $path := $fields }}{{ if not (hasKey $user $name) }}
- name: {{ $name }}
  valueFrom: {fieldRef: {fieldPath: {{ quote $path }}}}
{{- end }}{{ end }}
{{- range $name, $value := $fixed }}{{ if not (hasKey $user $name) }}
- name: {{ $name }}
  value: {{ toString $value | toJson }}
{{- end }}{{ end }}
{{- range $root.Values.resolved.pod.carriers }}
- name: {{ . }}
  valueFrom: {secretKeyRef: {name: {{ $run.name }}-tokens, key: {{ . }}}}
{{- end }}
{{- range $name := $run.userEnv }}
- name: {{ quote $name }}
  {{- range $key, $value := get $user $name }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
{{- end }}
{{- end -}}
