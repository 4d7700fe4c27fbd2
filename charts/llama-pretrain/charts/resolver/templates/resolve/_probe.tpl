{{/* run.probe, which is absent when the probe is off. */}}
{{- define "pilothouse.probe" -}}
{{- $run := .run }}{{ $given := .values.probe }}{{ $asked := .values.checks.probe -}}
{{- $alone := eq $run.engine "probe" -}}
{{- $probe := dict "enabled" true -}}
{{- range $key := list "timeout" "burnIn" -}}
  {{- with include "pilothouse.seconds" (list $ (print "probe." $key) (get $given $key)) | int }}{{ $_ := set $probe (print $key "S") . }}{{ end -}}
{{- end -}}
{{- with .platform.passMarkGbPerS }}{{ if not $run.embedded }}{{ $_ := set $probe "passMark" . }}{{ end }}{{ end -}}
{{- $racks := dict -}}
{{- range $node, $rack := $given.racks }}{{ $_ := set $racks $node (include "pilothouse.text" $rack) }}{{ end -}}
{{- with $racks }}{{ $_ := set $probe "racks" . }}{{ end -}}
{{- if and $probe.burnInS (not $alone) -}}
  {{- include "pilothouse.refuse" (list . "probe.burnIn={} would delay every attempt; use it with the probe recipe, or `pilothouse accept --burn-in`" $given.burnIn) -}}
{{- end -}}
{{- if or $alone (ternary $asked (and (eq $run.mode "train") (not $run.embedded)) (kindIs "bool" $asked)) -}}
  {{- $_ := set $run "probe" $probe -}}
{{- else if gt (len (omit $probe "enabled" "passMark")) 0 -}}
  {{- include "pilothouse.notice" (list . "the values under probe have no effect, as the probe is off; set checks.probe=true") -}}
{{- end -}}
{{- end -}}

{{/* Takes (list CONTEXT ARGUMENTS). The probe engine can be laid over a run's values, for its image, network and queue. */}}
{{- define "pilothouse.nothingToTrain" -}}
{{- $ctx := first . }}{{ $values := $ctx.values -}}
{{- if or $ctx.settings (last .) $values.workload_launcher (ne $ctx.run.mode "benchmark") (ne $ctx.run.task "pretrain") -}}
  {{- include "pilothouse.notice" (list $ctx "the probe engine trains nothing, so the other values under training, the arguments and the launcher have no effect") -}}
{{- end -}}
{{- $_ := set $ctx "settings" dict }}{{ $_ := set $ctx.run "mode" "benchmark" }}{{ $_ := set $ctx.run "task" "pretrain" -}}
{{- $_ := unset $values.training "modelConfig" -}}
{{- range list "onLossSpike" "maxRollbacks" "stragglerReport" }}{{ $_ := unset $values.resilience . }}{{ end -}}
{{- end -}}
