{{/* pod.mounts: the user's storage. Volumes are named by position, since a bucket name need not be a DNS label. */}}
{{- define "pilothouse.mounts" -}}
{{- $volumes := .values.volumes }}{{ $mounts := list -}}
{{- $enabled := ne (toString $volumes.gcsVolumes) "false" -}}
{{- range $section := list "volumes" "site" -}}
  {{- $lists := get $.values $section }}{{ $mark := eq $section "site" | ternary "site-" "" -}}
  {{- range $i, $entry := $lists.gcsMounts -}}
    {{- $entry = $entry | default dict -}}
    {{- $key := printf "%s.gcsMounts[%d]" $section $i -}}
    {{- with include "pilothouse.text" $entry.bucketName -}}
      {{- $mount := merge (dict "key" $key "name" (print $mark "gcs-" $i) "path" $entry.mountPath "readOnly" $entry.readOnly) (include "pilothouse.bucket" (list $ (print $key ".bucketName") .) | fromJson) -}}
      {{- $_ := set $mount "options" ($entry.mountOptions | default "" | nospace | splitList "," | compact) -}}
      {{- $_ := set $mount "attributes" ($entry.volumeAttributes | default dict) -}}
      {{- if $mount.prefix }}{{ $_ := set $mount "options" (append $mount.options (print "only-dir=" $mount.prefix)) }}{{ end -}}
      {{- range $mount.options }}{{ if regexMatch "^only-dir[=:]" . }}{{ $_ := set $mount "prefix" (substr 9 -1 . | trimAll "/") }}{{ end }}{{ end -}}
      {{- if has "ro" $mount.options }}{{ $_ := set $mount "readOnly" true }}{{ end -}}
      {{- if not $enabled -}}
        {{- $mount = pick $mount "key" "name" "path" -}}
        {{- include "pilothouse.notice" (list $ "volumes.gcsVolumes is false, so {} is an empty scratch folder and not the bucket {}" $mount.path .) -}}
      {{- end -}}
      {{- $mounts = append $mounts $mount -}}
    {{- end -}}
  {{- end -}}
  {{- with ternary (include "pilothouse.text" $.values.artifacts.bucket) "" (empty $mark) -}}
    {{- $bucket := include "pilothouse.bucket" (list $ "artifacts.bucket" .) | fromJson -}}
    {{- $mounts = append $mounts (dict "key" "artifacts.bucket" "name" "gcs-artifacts" "path" "/artifacts" "bucket" $bucket.bucket "prefix" "" "options" list "attributes" dict) -}}
    {{- $_ := set $.pod "bucketFolder" (printf "/artifacts/%s/%s" $bucket.prefix $.run.name | clean) -}}
  {{- end -}}
  {{- range $i, $entry := $lists.pvcMounts -}}
    {{- if and $entry $entry.claimName -}}
      {{- $mounts = append $mounts (dict "key" (printf "%s.pvcMounts[%d]" $section $i) "name" (print $mark "pvc-" $i) "path" $entry.mountPath "claim" $entry.claimName "readOnly" $entry.readOnly) -}}
    {{- end -}}
  {{- end -}}
  {{- range $i, $entry := $lists.mounts -}}
    {{- $text := include "pilothouse.text" $entry | trim -}}
    {{- $spec := regexReplaceAll ":r[ow]$" $text "" -}}
    {{- $path := regexFind ":/([^/:][^:]*)?$" $spec -}}
    {{- $source := trimSuffix $path $spec -}}
    {{- $mount := dict "key" (printf "%s.mounts[%d]" $section $i) "name" (print $mark "mount-" $i) "path" (trimPrefix ":" $path | default $source) "readOnly" (hasSuffix ":ro" $text) -}}
    {{- if hasPrefix "/" $source -}}
      {{- $mounts = append $mounts (set $mount "hostPath" $source) -}}
    {{- else if and $path (hasPrefix "gs://" $source) -}}
      {{- $_ := merge $mount (include "pilothouse.bucket" (list $ $mount.key $source) | fromJson) (dict "attributes" dict) -}}
      {{- $mounts = append $mounts (set $mount "options" (empty $mount.prefix | ternary list (list (print "only-dir=" $mount.prefix)))) -}}
    {{- else if and $path (regexMatch "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$" $source) -}}
      {{- $mounts = append $mounts (set $mount "claim" $source) -}}
    {{- else if $text -}}
      {{- include "pilothouse.refuse" (list $ "{}={} is not SOURCE:/PATH; write gs://bucket:/data, my-claim:/data or /node/path:/data" $mount.key $text) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- with $volumes.ssdMountPath -}}
  {{- $mounts = append $mounts (dict "key" "volumes.ssdMountPath" "name" "local-ssd" "path" . "hostPath" "/mnt/stateful_partition/kube-ephemeral-ssd") -}}
{{- end -}}

{{- /* A mount of the site's gives way to one of the run's at the same path. */ -}}
{{- $own := dict }}{{ $all := $mounts }}{{ $mounts = list -}}
{{- range $all }}{{ if not (hasPrefix "site." .key) }}{{ $_ := set $own (.path | default "" | clean) true }}{{ end }}{{ end -}}
{{- range $all }}{{ if not (and (hasPrefix "site." .key) (hasKey $own (.path | default "" | clean))) }}{{ $mounts = append $mounts . }}{{ end }}{{ end -}}

{{- $taken := dict -}}
{{- range list "/" "/dev/shm" .pod.plugin.folder "/workload/launcher" "/workload/run" "/workload/runtime" "/workload/scratch" }}{{ $_ := set $taken . "the chart" }}{{ end -}}
{{- range .pod.plugin.volumeMounts }}{{ $_ := set $taken .mountPath "the chart" }}{{ end -}}
{{- if or .values.workload.configFile .values.workload_config .values.run_script_config -}}
  {{- $_ := set .pod "configPath" (.values.workload.configPath | default "/workload/configs" | clean) -}}
  {{- with get $taken .pod.configPath }}{{ include "pilothouse.refuse" (list $ "workload.configPath={} is already used by {}; choose another path" $.pod.configPath .) }}{{ end -}}
  {{- $_ := set $taken .pod.configPath "workload.configPath" -}}
{{- end -}}
{{- range $mount := $mounts -}}
  {{- $_ := set $mount "path" ($mount.path | default "" | clean) -}}
  {{- if eq $mount.path "." -}}
    {{- include "pilothouse.refuse" (list $ "{} has no mountPath; add --set {}.mountPath=/PATH" $mount.key $mount.key) -}}
  {{- else if hasKey $taken $mount.path -}}
    {{- include "pilothouse.refuse" (list $ "{} mounts at {}, which is already used by {}; choose another path" $mount.key $mount.path (get $taken $mount.path)) -}}
  {{- end -}}
  {{- $_ := set $taken $mount.path $mount.key -}}
{{- end -}}
{{- $_ := set .pod "mounts" $mounts -}}
{{- if and .pod.bucketFolder (not (or .run.embedded .values.workload.serviceAccountName)) -}}
  {{- include "pilothouse.installNotice" (list . "the pods write as the service account default of namespace {}, which needs a grant on the bucket; `pilothouse doctor` prints it" .run.namespace) -}}
{{- end -}}
{{- end -}}

{{/* Takes (list CONTEXT KEY TEXT) and gives {"bucket", "prefix"} as JSON. */}}
{{- define "pilothouse.bucket" -}}
{{- $parts := regexReplaceAll "(?i)^gs://" (index . 2 | trim) "" | trimAll "/" | splitn "/" 2 -}}
{{- $prefix := $parts._1 | default "" -}}
{{- if or (not (regexMatch "^[a-z0-9][-_.a-z0-9]+[a-z0-9]$" $parts._0)) (gt (len $parts._0) 222) (regexMatch "[^.]{64}" $parts._0) -}}
  {{- include "pilothouse.refuse" (list (first .) "{}={} is not a bucket; write NAME or gs://NAME/PREFIX, where NAME has 3 to 63 lower-case letters, digits, -, _ or ." (index . 1) (index . 2)) -}}
{{- else if regexMatch "(^|/)\\.\\.(/|$)|," $prefix -}}
  {{- include "pilothouse.refuse" (list (first .) "{}={} has .. or a comma in its prefix, which a mount cannot express; choose another prefix" (index . 1) (index . 2)) -}}
{{- end -}}
{{- dict "bucket" $parts._0 "prefix" $prefix | toJson -}}
{{- end -}}

{{/* Takes (list CONTEXT PATH) and gives the position in pod.mounts of the deepest mount that holds PATH, or nothing. */}}
{{- define "pilothouse.mountOf" -}}
{{- $found := "" }}{{ $depth := 0 -}}
{{- range $i, $mount := (first .).pod.mounts -}}
  {{- if and (hasPrefix (print $mount.path "/") (print (clean (last $)) "/")) (gt (len $mount.path) $depth) -}}
    {{- $found = $i }}{{ $depth = len $mount.path -}}
  {{- end -}}
{{- end -}}
{{- $found -}}
{{- end -}}

{{/* The pod's volumes for pod.mounts. */}}
{{- define "pilothouse.mountVolumes" -}}
{{- $root := first . }}{{ $hostNetwork := last . -}}
{{- range $mount := $root.Values.resolved.pod.mounts }}
- name: {{ $mount.name }}
  {{- if $mount.bucket }}
  {{- $options := $mount.options }}
  {{- /* On these machine types the metadata cache never expires, so another node's rewrite would stay unseen. */}}
  {{- $wanted := concat (list "implicit-dirs") (empty $mount.written | ternary list (list "metadata-cache:ttl-secs:0" "metadata-cache:negative-ttl-secs:0")) }}
  {{- range $wanted }}
    {{- if not (contains (trimSuffix "0" .) (join "," $mount.options)) }}{{ $options = append $options . }}{{ end }}
  {{- end }}
  {{- $attributes := dict "bucketName" $mount.bucket "mountOptions" (join "," $options) }}
  {{- $asNode := eq (toString $root.Values.volumes.gcsPodIdentity) "false" }}
  {{- if and $hostNetwork (not $asNode) }}{{ $_ := set $attributes "hostNetworkPodKSA" "true" }}{{ end }}
  {{- /* The driver checks a bucket as the pod, whoever then uses it, and each check spends the project's quota of tokens. */}}
  {{- if or (and $hostNetwork $asNode) (gt (int $root.Values.resolved.run.nodes) 256) }}{{ $_ := set $attributes "skipCSIBucketAccessCheck" "true" }}{{ end }}
  {{- range list $root.Values.volumes.gcsAttributes $mount.attributes }}
    {{- range $key, $value := . }}{{ $_ := set $attributes $key (include "pilothouse.text" $value) }}{{ end }}
  {{- end }}
  csi:
    driver: gcsfuse.csi.storage.gke.io
    readOnly: {{ not (empty $mount.readOnly) }}
    volumeAttributes:
      {{- toYaml $attributes | nindent 6 }}
  {{- else if $mount.claim }}
  persistentVolumeClaim:
    claimName: {{ quote $mount.claim }}
    readOnly: {{ not (empty $mount.readOnly) }}
  {{- else if $mount.hostPath }}
  hostPath:
    path: {{ toJson $mount.hostPath }}
  {{- else }}
  emptyDir: {}
  {{- end }}
{{- end }}
{{- end -}}
