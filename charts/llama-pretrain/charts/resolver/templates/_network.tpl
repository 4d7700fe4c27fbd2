{{/* run.network, and the pod's interfaces, DNS and privileges. */}}
{{- define "pilothouse.network" -}}
{{- $platform := .run.platform }}{{ $network := .values.network -}}
{{- $local := eq $platform.name "local" -}}
{{- $modes := $platform.networkModes -}}
{{- $plugin := get (.root.Subcharts.resolver.Files.Get "data/plugins.yaml" | fromYaml) (.platform.plugin | default "gib") -}}
{{- $_ := set .pod "plugin" $plugin -}}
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
{{- if and (lt (int .run.gpus) (int $platform.gpusPerNode)) (not .run.embedded) -}}
  {{- /* Kueue may give two such runs one node. It counts neither host ports nor NICs, and a privileged pod sees every GPU. */ -}}
  {{- if or $network.mode (kindIs "bool" $network.hostNetwork) $subnetworks (get $network (first $plugin.values)) (eq (toString .values.volumes.gcsPodIdentity) "false") -}}
    {{- include "pilothouse.notice" (list . "a run of {} GPUs needs no GPU network, and in mode {} it cannot share its node with another; take all {} GPUs, or leave the network's values unset" .run.gpus $mode $platform.gpusPerNode) -}}
  {{- else -}}
    {{- $mode = "none" -}}
  {{- end -}}
{{- end -}}

{{- if eq $mode "multinic" -}}
  {{- if not $subnetworks -}}
    {{- $subnetworks = $plugin.networks.first -}}
    {{- range until (int $platform.rdmaNics) }}{{ $subnetworks = append $subnetworks (print $plugin.networks.prefix (add . $plugin.networks.from)) }}{{ end -}}
  {{- end -}}
  {{- $interfaces := list -}}
  {{- range $i, $name := $subnetworks }}{{ $interfaces = append $interfaces (dict "interfaceName" (print "eth" $i) "network" $name) }}{{ end -}}
  {{- $_ := set .pod "interfaces" $interfaces -}}
{{- else if $subnetworks -}}
  {{- include "pilothouse.notice" (list . "network.subnetworks has no effect in network mode {}; it is for mode multinic" $mode) -}}
{{- end -}}

{{- $tuner := include "pilothouse.text" $network.ncclTunerConfig | default $platform.tunerConfig | default "auto" -}}
{{- if not (or (eq $tuner "auto") (hasPrefix "/" $tuner)) -}}
  {{- include "pilothouse.refuse" (list . "network.ncclTunerConfig={} must be an absolute path or auto" $tuner) -}}
{{- end -}}
{{- $_ := set .run "network" (dict
  "mode" $mode
  "tunerConfig" (ternary "" $tuner (or (eq $tuner "auto") (and (eq $mode "none") (not $network.ncclTunerConfig))))
  "socketInterface" ($network.socketInterface | default (ternary "lo" "eth0" .run.embedded) | toString)) -}}
{{- $privileged := .values.workload.privileged -}}
{{- $_ := set .pod "privileged" (ternary $privileged (or (eq $mode "host") (and (ne $mode "none") (not (empty $platform.privileged)))) (kindIs "bool" $privileged)) -}}
{{- $_ := set .pod "computeDomain" (and (gt (int $platform.nodesPerRack) 1) (ne $mode "none")) -}}
{{- include "pilothouse.dns" . -}}
{{- end -}}

{{- define "pilothouse.dns" -}}
{{- $given := .values.network.dnsConfig | default dict }}{{ $config := dict -}}
{{- range $key := list "nameservers" "searches" -}}
  {{- with get $given $key | include "pilothouse.words" | fromJsonArray }}{{ $_ := set $config $key . }}{{ end -}}
{{- end -}}
{{- range $given.options -}}
  {{- $option := pick . "name" }}{{ with include "pilothouse.text" .value }}{{ $_ := set $option "value" . }}{{ end -}}
  {{- $_ := set $config "options" (append ($config.options | default list) $option) -}}
{{- end -}}
{{- range $config.nameservers -}}
  {{- if or (gt (len $config.nameservers) 3) (not (regexMatch "^(((25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])\\.){3}(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])|[0-9a-fA-F]*:[0-9a-fA-F:.]+)$" .)) -}}
    {{- include "pilothouse.refuse" (list $ "network.dnsConfig.nameservers={} must be one to three IP addresses; `kubectl get service -n kube-system kube-dns-upstream` shows the usual one" (join "," $config.nameservers)) -}}
  {{- end -}}
{{- end -}}
{{- if $config.nameservers -}}
  {{- /* The pod then gets nothing from the cluster, so these are what Kubernetes would have given it. */ -}}
  {{- $domain := .values.network.clusterDomain | default "cluster.local" -}}
  {{- $_ := merge $config (dict "searches" (list (print .run.namespace ".svc." $domain) (print "svc." $domain) $domain) "options" (list (dict "name" "ndots" "value" "5"))) -}}
{{- end -}}
{{- $_ := set .pod "dnsConfig" $config -}}
{{- if gt (int .run.nodes) 1000 -}}
  {{- include "pilothouse.notice" (list . "before GKE 1.36 kube-dns knows only 1,000 of the run's {} pods, and rank 0 may be missing; use Cloud DNS for GKE, or 1.36" .run.nodes) -}}
{{- end -}}
{{- end -}}

{{/* run.metricsPort. */}}
{{- define "pilothouse.metrics" -}}
{{- $given := .values.metrics }}{{ $master := .values.network.masterPort | default 6002 | int -}}
{{- if eq (toString $given.enabled) "false" -}}
  {{- if $given.podMonitoring }}{{ include "pilothouse.notice" (list . "metrics.podMonitoring has no effect, as metrics.enabled is false") }}{{ end -}}
{{- else if and (or $given.enabled $given.port $given.podMonitoring) (ne .run.engine "probe") -}}
  {{- range .run.stages }}{{ if .trains }}{{ $_ := set $.run "metricsPort" ($given.port | default (add $master 2) | int) }}{{ $_ := set $.pod "metricsStage" .name }}{{ end }}{{ end -}}
  {{- if or (has (int .run.metricsPort) (list $master (add1 $master | int))) (gt (int .run.metricsPort) 65535) -}}
    {{- include "pilothouse.refuse" (list . "metrics.port={} is network.masterPort, the port after it, or above 65535; choose another" .run.metricsPort) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
