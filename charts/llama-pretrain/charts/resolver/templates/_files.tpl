{{/* pod.launcher and pod.configFiles: the user's files, as a Linux shell needs them. */}}
{{- define "pilothouse.files" -}}
{{- $values := .values }}{{ $workload := $values.workload -}}
{{- $files := dict -}}
{{- range $key := list "workload_launcher" "workload_config" "run_script_config" -}}
  {{- $text := get $values $key | include "pilothouse.text" | trimPrefix "\ufeff" | replace "\r\n" "\n" -}}
  {{- if contains "\x00" $text }}{{ include "pilothouse.refuse" (list $ "{} is binary or UTF-16; save it as UTF-8 text" $key) }}{{ end -}}
  {{- $_ := set $files $key $text -}}
{{- end -}}
{{- if regexMatch "^[-\\w./]+\\.(sh|bash)$" $files.workload_launcher -}}
  {{- include "pilothouse.refuse" (list . "workload_launcher={} is a file's name and not its text; use --set-file, not --set" $files.workload_launcher) -}}
{{- end -}}
{{- if and (eq .run.engine "custom") (not $values.workload_launcher) -}}
  {{- include "pilothouse.refuse" (list . "training.engine=custom runs your launcher alone, and none was given; add --set-file workload_launcher=FILE") -}}
{{- end -}}
{{- $_ := set .pod "launcher" ($files.workload_launcher | default (.root.Files.Get "launcher.sh")) -}}

{{- $configs := dict -}}
{{- if or $workload.configFile $files.workload_config -}}
  {{- $_ := set $configs ($workload.configFile | default "workload-configuration") ($files.workload_config | default "config: null\n") -}}
  {{- if not $files.workload_config -}}
    {{- include "pilothouse.notice" (list . "workload.configFile={} has no content; add --set-file workload_config=FILE if your launcher reads it" $workload.configFile) -}}
  {{- end -}}
{{- end -}}
{{- if $files.run_script_config -}}
  {{- $name := $workload.runScript | default "run_script.py" -}}
  {{- if hasKey $configs $name }}{{ include "pilothouse.refuse" (list . "workload.configFile and workload.runScript are both {}; rename one" $name) }}{{ end -}}
  {{- $_ := set $configs $name $files.run_script_config -}}
{{- else if $workload.runScript -}}
  {{- include "pilothouse.notice" (list . "workload.runScript={} has no content; add --set-file run_script_config=FILE if your launcher reads it" $workload.runScript) -}}
{{- end -}}
{{- $_ := set .pod "configFiles" $configs -}}

{{- range $what, $size := dict "workload_launcher" (len $files.workload_launcher) "workload_config with run_script_config" (add (len $files.workload_config) (len $files.run_script_config)) "workload.arguments" (join " " .run.arguments | len) -}}
  {{- if gt (int $size) 1000000 -}}
    {{- include "pilothouse.refuse" (list $ "{} has {} bytes, and a ConfigMap holds 1 MiB; keep it under 1,000,000 bytes, or put the file on a mount" $what $size) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Notices for the gpu-recipes keys that have no effect here. */}}
{{- define "pilothouse.legacy" -}}
{{- range $section, $keys := .root.Subcharts.resolver.Files.Get "data/legacy.yaml" | fromYaml -}}
  {{- range $key, $advice := $keys -}}
    {{- if get (empty $section | ternary $.values (get $.values $section)) $key -}}
      {{- include "pilothouse.notice" (list $ "{} has no effect here: {}" (print $section "." $key | trimPrefix ".") $advice) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* The runtime's files as JSON, by the suffix of their ConfigMap's name: -runtime, or -runtime-FOLDER. A large folder goes on in -runtime-FOLDER-2.
Other engines are left out, to keep Helm's Secret small, unless the user's launcher may start one. */}}
{{- define "pilothouse.runtimeFiles" -}}
{{- $groups := dict }}{{ $bytes := dict -}}
{{- $unused := without (list "bridge" "nemo2" "smoke") (dig "engine" "" (.Values.training | default dict) | default "bridge") | join "|" -}}
{{- range $path, $content := .Subcharts.runtime.Files.Glob "pilothouse_pod/**.py" -}}
  {{- if and (not $.Values.workload_launcher) (regexMatch (printf "/engines/(%s)/" $unused) $path) }}{{ continue }}{{ end -}}
  {{- $suffix := concat (list "-runtime") (dir $path | splitList "/" | rest) | join "-" -}}
  {{- $_ := set $bytes $suffix (add (get $bytes $suffix | default 0) (len $content)) -}}
  {{- with div (get $bytes $suffix) 200000 }}{{ $suffix = print $suffix "-" (add1 .) }}{{ end -}}
  {{- $_ := set $groups $suffix (append (get $groups $suffix | default list) $path) -}}
{{- end -}}
{{- toJson $groups -}}
{{- end -}}
