{{/* settings: what the user set under `training`, then what the overrides in the arguments set. */}}
{{- define "pilothouse.settings" -}}
{{- $training := .values.training -}}
{{- $_ := merge .run (dict "engine" ($training.engine | default "bridge") "mode" ($training.mode | default "benchmark") "task" ($training.task | default "pretrain")) -}}
{{- if .values.trial }}{{ $_ := set .run "trial" true }}{{ end -}}
{{- $_ := set .pod "safeStart" (or (eq .run.mode "train") (not (empty .values.trial))) -}}
{{- range $key, $value := omit $training "engine" "mode" "task" -}}
  {{- $group := kindIs "map" $value -}}
  {{- range $child, $leaf := ternary $value (dict "" $value) $group -}}
    {{- if include "pilothouse.text" $leaf }}{{ $_ := set $.settings (print $key (ternary "." "" $group) $child) $leaf }}{{ end -}}
  {{- end -}}
{{- end -}}

{{- /* As NAME=PATH. A null takes a set away. */ -}}
{{- $sets := list -}}
{{- range $name, $files := get .settings "validation.sets" | default dict -}}
  {{- if not (kindIs "invalid" $files) -}}
    {{- range kindIs "slice" $files | ternary $files (list $files) | default (list "") }}{{ $sets = append $sets (print $name "=" (include "pilothouse.text" .)) }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- $_ := unset .settings "validation.sets" }}{{ with $sets }}{{ $_ := set $.settings "validation.sets" . }}{{ end -}}

{{- if eq (toString .settings.weights) "random" -}}
  {{- $_ := unset .settings "weights" -}}
  {{- if ne .run.task "pretrain" }}{{ include "pilothouse.refuse" (list . "training.weights=random is for pre-training; give training.task={} a trained model" .run.task) }}{{ end -}}
{{- end -}}

{{- if and (eq (toString (get .settings "checkpoint.inherit")) "weights") (get .settings "checkpoint.loadFrom") -}}
  {{- if or .settings.weights (get .settings "checkpoint.pretrained") }}{{ include "pilothouse.refuse" (list . "training.checkpoint.inherit=weights takes them from loadFrom, and training.weights or training.checkpoint.pretrained names others; keep one") }}{{ end -}}
  {{- $_ := set .settings "checkpoint.pretrained" (get .settings "checkpoint.loadFrom") }}{{ $_ := unset .settings "checkpoint.loadFrom" -}}
{{- end -}}

{{- $arguments := list -}}
{{- range concat (.values.workload.defaultArguments | default list) (.values.workload.arguments | default list) -}}
  {{- include "pilothouse.exactNumber" (list $ "one of workload.arguments" .) -}}
  {{- if not (kindIs "invalid" .) }}{{ $arguments = append $arguments (include "pilothouse.text" .) }}{{ end -}}
{{- end -}}
{{- $_ := set .run "arguments" $arguments -}}
{{- if eq .run.engine "probe" }}{{ include "pilothouse.nothingToTrain" . }}{{ end -}}
{{- include "pilothouse.settingsAsText" . -}}
{{- if .run.arguments }}{{ include "pilothouse.overrides" . }}{{ end -}}
{{- end -}}

{{/* allocation.settings. Numbers go as text, so that Python reads the digits that the user wrote. */}}
{{- define "pilothouse.settingsAsText" -}}
{{- $texts := dict -}}
{{- range $key, $value := .settings -}}
  {{- if kindIs "slice" $value -}}
    {{- $words := list }}{{ range $value }}{{ $words = append $words (include "pilothouse.text" .) }}{{ end -}}
    {{- $_ := set $texts $key $words -}}
  {{- else -}}
    {{- $_ := set $texts $key (kindIs "bool" $value | ternary $value (include "pilothouse.text" $value)) -}}
  {{- end -}}
{{- end -}}
{{- /* Its text is in run.model already. */ -}}
{{- if $texts.modelConfig }}{{ $_ := set $texts "modelConfig" "config.json" }}{{ end -}}
{{- $_ := set .allocation "settings" $texts -}}
{{- end -}}

{{/* Takes from the overrides the sizes and folders that the manifests follow. `resolve()` refuses a bad one. */}}
{{- define "pilothouse.overrides" -}}
{{- $keys := get (.root.Subcharts.resolver.Files.Get "data/override-keys.yaml" | fromYaml) .run.engine | default dict -}}
{{- $_ := set . "overrideKeys" $keys -}}
{{- range .run.arguments -}}
  {{- $parts := splitn "=" 2 . -}}
  {{- $setting := contains "=" . | ternary (get $keys (trimAll "+~ " $parts._0)) "" -}}
  {{- $text := $parts._1 | default "" | trim | trimAll "'\"" -}}
  {{- /* This one cannot wait for the pod, since the secret would by then be in the manifests. */ -}}
  {{- with get (dict "-hf" "hfToken" "--hf_token" "hfToken" "-wdk" "wandbKey" "--wandb_key" "wandbKey") $parts._0 -}}
    {{- if $keys }}{{ include "pilothouse.refuse" (list $ "workload.arguments has the flag {}, whose secret would show in the list of processes; use workload.{}Secret" $parts._0 .) }}{{ end -}}
  {{- end -}}
  {{- $null := has (lower $text) (list "null" "none") -}}
  {{- if has $setting (list "parallelism.layout" "checkpoint.folder" "checkpoint.loadFrom" "checkpoint.pretrained") -}}
    {{- $_ := set $.settings $setting (ternary "" $text $null) -}}
  {{- else if and $setting (regexMatch "^[1-9][0-9]{0,8}$" $text) -}}
    {{- $_ := set $.settings $setting (int $text) -}}
  {{- else if or (and $null (has $setting (list "parallelism.vp" "parallelism.etp"))) (and (eq $text "0") (hasPrefix "validation." $setting)) -}}
    {{- $_ := set $.settings $setting 0 -}}
  {{- else if eq $setting "fsdp" -}}
    {{- $_ := set $.settings $setting (eq (lower $text) "true") -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* The probe engine can be laid over a run's values, for its image, network and queue. */}}
{{- define "pilothouse.nothingToTrain" -}}
{{- if or .settings .run.arguments .values.workload_launcher (ne .run.mode "benchmark") (ne .run.task "pretrain") -}}
  {{- include "pilothouse.notice" (list . "the probe engine trains nothing, so the other values under training, the arguments and the launcher have no effect") -}}
{{- end -}}
{{- $_ := set . "settings" dict -}}
{{- range $key, $value := dict "mode" "benchmark" "task" "pretrain" "arguments" list }}{{ $_ := set $.run $key $value }}{{ end -}}
{{- $_ := unset .values.training "modelConfig" -}}
{{- range list "onLossSpike" "maxRollbacks" "stragglerReport" }}{{ $_ := unset $.values.resilience . }}{{ end -}}
{{- end -}}

{{/* A run on the user's own data that is a benchmark only by default may be meant to give a model. */}}
{{- define "pilothouse.unsavedTraining" -}}
{{- $s := .settings -}}
{{- if or (get $s "data.raw") (get $s "data.chat") (get $s "data.paths") -}}
  {{- $long := or $s.tokens $s.epochs (gt (int $s.steps) 100) -}}
  {{- include (empty $long | ternary "pilothouse.notice" "pilothouse.refuse") (list . "this run would train on your data and save nothing; set training.mode=train to keep the model, or training.mode=benchmark to measure its speed") -}}
{{- end -}}
{{- end -}}
