{{/* run.image, and pod.nemoRelease if it is one of NVIDIA's. */}}
{{- define "pilothouse.image" -}}
{{- $run := .run -}}
{{- $images := dict "nemo2" "25.09" -}}
{{- $_ := set $run "image" (include "pilothouse.text" .values.workload.image | trim | default (print "nvcr.io/nvidia/nemo:" (get $images $run.engine | default .root.Chart.AppVersion))) -}}
{{- if regexMatch "\\s" $run.image }}{{ include "pilothouse.refuse" (list . "workload.image=\"{}\" has a space in it; write REGISTRY/NAME:TAG" $run.image) }}{{ end -}}
{{- $_ := set .pod "nemoRelease" (regexFind "/nvidia/nemo:[0-9]{2}\\.[0-9]{2}" $run.image | trimPrefix "/nvidia/nemo:") -}}
{{- end -}}

{{/* A model that the image's trainer cannot build, or whose weights it cannot read. */}}
{{- define "pilothouse.buildable" -}}
{{- $run := .run }}{{ $s := .settings }}{{ $config := .pod.modelConfig -}}
{{- if and $config (has $run.engine (list "bridge" "smoke")) -}}
  {{- $table := .root.Files.Get "data/images.yaml" | fromYaml }}{{ $class := first $config.architectures | trimSuffix "ForCausalLM" -}}
  {{- /* Bridge goes by the class of a model's own code, if it has any. */ -}}
  {{- $own := kindIs "map" $config.auto_map | ternary $config.auto_map dict -}}
  {{- $coded := get $own "AutoModelForCausalLM" | toString | splitList "." | last | trimSuffix "ForCausalLM" -}}
  {{- $releases := list -}}
  {{- range $release, $names := $table.classes -}}
    {{- if or $releases (has $class (splitList " " $names)) (has $coded (splitList " " $names)) }}{{ $releases = append $releases $release }}{{ end -}}
  {{- end -}}
  {{- $stock := and (hasKey $table.classes .pod.nemoRelease) (not .values.workload_launcher) -}}
  {{- range .values.workload.envs }}{{ if eq (toString .name) "PYTHONPATH" }}{{ $stock = false }}{{ end }}{{ end -}}
  {{- if or (ne $run.engine "bridge") (has .pod.nemoRelease $releases) -}}
  {{- else if $stock -}}
    {{- include "pilothouse.refuse" (list . "Megatron-Bridge in {} cannot build a {}ForCausalLM; {}" $run.image $class (empty $releases | ternary "choose another model, or a workload.image that has it" (print "set workload.image to NeMo " (first $releases)))) -}}
  {{- else if not $releases -}}
    {{- include "pilothouse.notice" (list . "the run stops at its start if the image's Megatron-Bridge lacks {}ForCausalLM, as NVIDIA's do" $class) -}}
  {{- end -}}
  {{- $quantised := kindIs "map" $config.quantization_config | ternary $config.quantization_config dict -}}
  {{- $imports := and (or $s.weights (get $s "finetune.source")) (dig "finetune.import" (not (get $s "checkpoint.pretrained")) $s) -}}
  {{- $method := $quantised.quant_method | default "" | toString -}}
  {{- if and $imports $method (ne $method (get $table.unquantised $class)) -}}
    {{- include "pilothouse.refuse" (list . "the model's config says that its weights are quantised by {}, which the import cannot undo; use the original weights and their config" (abbrev 40 $method)) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
