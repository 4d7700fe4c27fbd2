{{/* run.network, and the pod's interfaces and privileges. */}}
{{- define "pilothouse.network" -}}
{{- $platform := .run.platform }}{{ $network := .values.network -}}
{{- $local := eq $platform.name "local" -}}
{{- $modes := $platform.networkModes -}}
{{- $subnetworks := include "pilothouse.words" $network.subnetworks | fromJsonArray -}}
{{- $mode := first $modes -}}
{{- if $network.mode -}}
  {{- $mode = $network.mode -}}
  {{- if and (kindIs "bool" $network.hostNetwork) (ne $network.hostNetwork (eq $mode "host")) -}}
    {{- include "pilothouse.refuse" (list . "network.mode={} contradicts network.hostNetwork={}; set one of them" $mode $network.hostNetwork) -}}
  {{- end -}}
{{- else if $local -}}
{{- else if kindIs "bool" $network.hostNetwork -}}
  {{- $mode = ternary "host" (without $modes "host" | first) $network.hostNetwork -}}
{{- else if $subnetworks -}}
  {{- $mode = "multinic" -}}
{{- end -}}
{{- if not (has $mode $modes) -}}
  {{- include "pilothouse.refuse" (list . "network.mode={} does not exist on {}; use {}" $mode $platform.name (join " or " $modes | replace "none" "null")) -}}
{{- end -}}

{{- if eq $mode "multinic" -}}
  {{- if not $subnetworks -}}
    {{- $subnetworks = list "default" "gvnic-1" -}}
    {{- range until (int $platform.rdmaNics) }}{{ $subnetworks = append $subnetworks (print "rdma-" .) }}{{ end -}}
  {{- end -}}
  {{- $interfaces := list -}}
  {{- range $i, $name := $subnetworks }}{{ $interfaces = append $interfaces (dict "interfaceName" (print "eth" $i) "network" $name) }}{{ end -}}
  {{- $_ := set .pod "interfaces" $interfaces -}}
{{- else if $subnetworks -}}
  {{- include "pilothouse.notice" (list . "network.subnetworks has no effect in network mode {}; it is for mode multinic" $mode) -}}
{{- end -}}

{{- $plugin := include "pilothouse.text" $network.gibVersion | default $platform.gibImage | default "none" -}}
{{- if regexMatch "^v?[0-9]+(\\.[0-9]+)+$" $plugin -}}
  {{- $plugin = print (splitList ":" (toString $platform.gibImage) | first) ":v" (trimPrefix "v" $plugin) -}}
{{- end -}}
{{- if and (contains "/gpudirect-gib/" $plugin) (ne (contains "arm64" $plugin) (eq (toString $platform.arch) "arm64")) (not $local) -}}
  {{- include "pilothouse.refuse" (list . "network.gibVersion={} is built for another CPU than {}'s {}; check platform, or use {}" $plugin $platform.name $platform.arch $platform.gibImage) -}}
{{- end -}}
{{- if and (ge .pod.nemoRelease "26.06") (regexMatch "/gpudirect-gib/.*:v1\\.(0\\.[0-9]+|1\\.[01])$" $plugin) -}}
  {{- include "pilothouse.notice" (list . "{} brings an older NCCL than {} is reported to need; unset network.gibVersion to get v1.1.2" $plugin .run.image) -}}
{{- end -}}
{{- $tuner := include "pilothouse.text" $network.ncclTunerConfig | default $platform.tunerConfig | default "auto" -}}
{{- if not (or (eq $tuner "auto") (hasPrefix "/" $tuner)) -}}
  {{- include "pilothouse.refuse" (list . "network.ncclTunerConfig={} must be an absolute path or auto" $tuner) -}}
{{- end -}}
{{- $_ := set .run "network" (dict
  "mode" $mode
  "pluginImage" (ternary "" $plugin (or .run.embedded (eq $plugin "none")))
  "tunerConfig" (ternary "" $tuner (eq $tuner "auto"))
  "socketInterface" ($network.socketInterface | default (ternary "lo" "eth0" .run.embedded) | toString)) -}}
{{- $privileged := .values.workload.privileged -}}
{{- $_ := set .pod "privileged" (ternary $privileged (or (eq $mode "host") (not (empty $platform.privileged))) (kindIs "bool" $privileged)) -}}
{{- end -}}
