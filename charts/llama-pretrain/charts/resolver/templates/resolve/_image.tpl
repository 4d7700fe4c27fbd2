{{/* run.image, and pod.nemoRelease if it is one of NVIDIA's. */}}
{{- define "pilothouse.image" -}}
{{- $run := .run -}}
{{- $images := dict "nemo2" "25.09" -}}
{{- $_ := set $run "image" (include "pilothouse.text" .values.workload.image | trim | default (print "nvcr.io/nvidia/nemo:" (get $images $run.engine | default .root.Chart.AppVersion))) -}}
{{- if regexMatch "\\s" $run.image }}{{ include "pilothouse.refuse" (list . "workload.image=\"{}\" has a space in it; write REGISTRY/NAME:TAG" $run.image) }}{{ end -}}
{{- $_ := set .pod "nemoRelease" (regexFind "/nvidia/nemo:[0-9]{2}\\.[0-9]{2}" $run.image | trimPrefix "/nvidia/nemo:") -}}
{{- end -}}
