{{/* The network plugin's part of run.network. It fills in pod.plugin, the platform's record of data/plugins.yaml. */}}
{{- define "pilothouse.plugin" -}}
{{- $run := .run }}{{ $platform := $run.platform }}{{ $network := .values.network }}{{ $plugin := .pod.plugin -}}
{{- $key := first $plugin.values }}{{ $default := get $platform (print .platform.plugin "Image") -}}
{{- range .root.Subcharts.resolver.Files.Get "data/plugins.yaml" | fromYaml -}}
  {{- range .values -}}
    {{- if and (get $network .) (not (has . $plugin.values)) -}}
      {{- include "pilothouse.notice" (list $ "network.{} has no effect here: the plugin of {} is chosen with network.{}" . $platform.name $key) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- $image := include "pilothouse.versionOf" (list ($default | default "none") (get $network $key)) -}}
{{- if and (contains "/gpudirect-" $image) $platform.arch (ne (contains "arm64" $image) (eq (toString $platform.arch) "arm64")) -}}
  {{- include "pilothouse.refuse" (list . "network.{}={} is built for another CPU than {}'s {}; check platform, or use {}" $key $image $platform.name $platform.arch $default) -}}
{{- end -}}
{{- with $plugin.daemon -}}
  {{- $daemon := include "pilothouse.versionOf" (list .image $network.daemonVersion) -}}
  {{- if and (ne $image "none") (ne (empty (get $network $key)) (empty $network.daemonVersion)) (or (ne $image $default) (ne $daemon .image)) -}}
    {{- include "pilothouse.refuse" (list $ "the plugin {} is not known to work with the daemon {}; Google releases them in pairs, so set both network.{} and network.daemonVersion" $image $daemon $key) -}}
  {{- else if eq $daemon "none" -}}
    {{- include "pilothouse.refuse" (list $ "network.daemonVersion=none leaves out a daemon that the plugin cannot work without; name its image, or unset it") -}}
  {{- end -}}
  {{- $_ := set . "image" $daemon -}}
  {{- if regexMatch $plugin.oldDaemon.images $daemon }}{{ $_ := set . "startupProbe" $plugin.oldDaemon.startupProbe }}{{ end -}}
  {{- if $.pod.privileged }}{{ $_ := set .securityContext "privileged" true }}{{ end -}}
{{- end -}}
{{- if and $network.ncclBuildType (has "ncclBuildType" $plugin.values) -}}
  {{- $_ := set $plugin "install" (printf "%s --nccl-buildtype=%d" $plugin.install (int $network.ncclBuildType)) -}}
{{- end -}}

{{- /* An image of the user's own that has Megatron-Bridge is most likely built on one of these. */ -}}
{{- $flexible := not (empty $plugin.takesOtherNccl) -}}
{{- $recent := or (ge .allocation.nemoRelease "26.06") (and $flexible (not .allocation.nemoRelease) (has $run.engine (list "bridge" "smoke" "probe"))) -}}
{{- $tooOld := and $recent (regexMatch $plugin.oldNccl (eq $image "none" | ternary $default $image)) -}}
{{- $nccl := $network.nccl | default (and $tooOld $flexible | ternary "image" "plugin") -}}
{{- if and $tooOld (eq $nccl "plugin") -}}
  {{- include "pilothouse.notice" (list . "{} brings an older NCCL than {} is reported to need; {}" $image $run.image (print "unset network." (ternary "nccl" $key $flexible))) -}}
{{- end -}}

{{- $used := and (not $run.embedded) (ne $run.network.mode "none") -}}
{{- if and $used (eq $image "none") }}{{ $_ := set $plugin "folder" $plugin.preinstalled }}{{ end -}}
{{- $_ := set $run.network "pluginImage" (and $used (ne $image "none") | ternary $image "") -}}
{{- if $used -}}
  {{- $record := dict "name" $plugin.name "value" $key "libraries" (print $plugin.folder "/lib64") "settings" ($plugin.settings | default dict) -}}
  {{- $tag := regexFind ":v[0-9]+\\.[0-9]+\\.[0-9]+$" $image | trimPrefix ":v" -}}
  {{- with $plugin.oldestDriver }}{{ if and $tag (contains "/gpudirect-" $image) (semverCompare (print ">=" .from) $tag) }}{{ $_ := set $record "oldestDriver" .driver }}{{ end }}{{ end -}}
  {{- $_ := set $run.network "plugin" $record -}}
  {{- if eq $nccl "image" }}{{ $_ := set $run.network "imageNccl" true }}{{ end -}}
{{- end -}}
{{- end -}}

{{/* Takes (list IMAGE GIVEN). GIVEN is another image, a version of this one, or nothing. */}}
{{- define "pilothouse.versionOf" -}}
{{- $given := include "pilothouse.text" (last .) | trim -}}
{{- if regexMatch "^v?[0-9]+(\\.[0-9]+)+([-_][0-9]+)?$" $given -}}
  {{- splitList ":" (first .) | first }}:v{{ trimPrefix "v" $given -}}
{{- else -}}
  {{- $given | default (first .) -}}
{{- end -}}
{{- end -}}
