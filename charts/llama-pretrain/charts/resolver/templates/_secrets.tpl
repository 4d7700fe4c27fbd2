{{/* Moves the credentials among the user's variables, arguments and files to pod.secrets, the release's Secret.
pod.carriers: variables that bring an argument, or a part of a variable, from there. pod.secretFiles: the volumes whose
files are there. node/secrets.py is the pod's side. */}}
{{- define "pilothouse.secrets" -}}
{{- $_ := set . "patterns" (.root.Subcharts.resolver.Files.Get "data/credentials.yaml" | fromYaml) -}}
{{- $_ := set .pod "carriers" list }}{{ $_ := set .pod "secretFiles" dict -}}
{{- $_ := set . "known" list -}}
{{- $known := values .pod.secrets -}}
{{- range $name, $entry := .pod.env -}}
  {{- if not $entry.value }}{{ continue }}{{ end -}}
  {{- if include "pilothouse.isCredential" (list $ $name $entry.value) }}{{ $known = append $known (replace "$$" "$" $entry.value) }}{{ end -}}
  {{- $known = concat $known (include "pilothouse.credentialsIn" (list $ $entry.value) | fromJsonArray) -}}
{{- end -}}
{{- /* A short one could be a word of any path. */ -}}
{{- range sortAlpha $known }}{{ if ge (len .) 8 }}{{ $_ := set $ "known" (append $.known .) }}{{ end }}{{ end -}}

{{- range $name := .run.userEnv -}}
  {{- $value := (get $.pod.env $name).value -}}
  {{- if and $value (ne $name "ARTIFACT_DIR") (include "pilothouse.isSecretVariable" (list $ $name $value)) }}{{ include "pilothouse.hideVariable" (list $ $name $value) }}{{ end -}}
{{- end -}}

{{- $masked := include "pilothouse.maskedArguments" (list . .run.arguments) | fromJsonArray -}}
{{- range $i, $word := .run.arguments -}}
  {{- if ne $word (index $masked $i) }}{{ include "pilothouse.carry" (list $ (print "PILOTHOUSE_SECRET_ARGUMENT_" $i) $word) }}{{ end -}}
{{- end -}}
{{- if .run.arguments }}{{ $_ := set .run "arguments" $masked }}{{ end -}}

{{- range $volume, $files := dict "launcher" (empty .values.workload_launcher | ternary dict (dict "launch-workload.sh" .pod.launcher)) "config" .pod.configFiles -}}
  {{- if and $files (include "pilothouse.holdsCredential" (list $ (values $files | sortAlpha | join "\n"))) }}{{ include "pilothouse.hideFiles" (list $ $volume $files) }}{{ end -}}
{{- end -}}
{{- end -}}

{{/* Takes (list CONTEXT NAME VALUE). Kubernetes replaces $$ and $(NAME) in a value, but not in what a Secret holds. So
a value that refers to variables keeps the references, and the text between them goes to the Secret in parts. */}}
{{- define "pilothouse.hideVariable" -}}
{{- $ctx := first . }}{{ $name := index . 1 -}}
{{- $value := "" }}{{ $text := "" -}}
{{- /* The last, empty piece ends the last part. */ -}}
{{- range $piece := append (regexFindAll `\$\$|\$\([^)]*\)|\$|[^$]+` (last .) -1) "" -}}
  {{- $other := hasPrefix "$(" $piece | ternary (trimPrefix "$(" $piece | trimSuffix ")") "" -}}
  {{- $refers := or (has $other $ctx.run.userEnv) (regexMatch "^[A-Z][A-Z0-9_]*$" $other) -}}
  {{- if or $refers (and $value (not $piece)) -}}
    {{- if $text -}}
      {{- $carrier := print "PILOTHOUSE_SECRET_PART_" (len $ctx.pod.carriers) -}}
      {{- include "pilothouse.carry" (list $ctx $carrier $text) -}}
      {{- $value = print $value "$(" $carrier ")" }}{{ $text = "" -}}
    {{- end -}}
    {{- $value = print $value $piece -}}
  {{- else -}}
    {{- $text = print $text (eq $piece "$$" | ternary "$" $piece) -}}
  {{- end -}}
{{- end -}}
{{- if $value -}}
  {{- $_ := set $ctx.pod.env $name (dict "value" $value) -}}
{{- else -}}
  {{- $_ := set $ctx.pod.secrets $name $text -}}
  {{- $_ := set $ctx.pod.env $name (dict "valueFrom" (dict "secretKeyRef" (dict "name" (print $ctx.run.name "-tokens") "key" $name))) -}}
{{- end -}}
{{- $_ := set $ctx.run "secretEnv" (append $ctx.run.secretEnv $name) -}}
{{- end -}}

{{/* Takes (list CONTEXT NAME TEXT). */}}
{{- define "pilothouse.carry" -}}
{{- $pod := (first .).pod -}}
{{- $_ := set $pod.secrets (index . 1) (last .) }}{{ $_ := set $pod "carriers" (append $pod.carriers (index . 1)) -}}
{{- end -}}

{{/* Takes (list CONTEXT VOLUME FILES), and leaves in pod.secretFiles a source for a projected volume. */}}
{{- define "pilothouse.hideFiles" -}}
{{- $ctx := first . }}{{ $volume := index . 1 }}{{ $items := list -}}
{{- range $path, $text := last . -}}
  {{- $key := print $volume "." $path -}}
  {{- $_ := set $ctx.pod.secrets $key $text }}{{ $items = append $items (dict "key" $key "path" $path) -}}
{{- end -}}
{{- $_ := set $ctx.pod.secretFiles $volume (dict "secret" (dict "name" (print $ctx.run.name "-tokens") "items" $items)) -}}
{{- end -}}

{{/* The rest follow the functions of records/credentials.py. Those that ask a question give text for yes. */}}

{{/* Takes (list CONTEXT NAME VALUE). */}}
{{- define "pilothouse.isCredential" -}}
{{- $patterns := (first .).patterns }}{{ $pair := rest . | join "=" -}}
{{- if and (regexMatch $patterns.name (index . 1)) (or (regexMatch $patterns.always $pair) (not (regexMatch $patterns.ordinary $pair))) }}yes{{ end -}}
{{- end -}}

{{/* Takes (list CONTEXT NAME VALUE). */}}
{{- define "pilothouse.isSecretVariable" -}}
{{- or (include "pilothouse.isCredential" .) (include "pilothouse.holdsCredential" (list (first .) (last .))) -}}
{{- end -}}

{{/* Takes (list CONTEXT TEXT). */}}
{{- define "pilothouse.holdsCredential" -}}
{{- if or (include "pilothouse.credentialsIn" . | fromJsonArray) (include "pilothouse.holdsKey" .) }}yes{{ end -}}
{{- end -}}

{{- define "pilothouse.holdsKey" -}}
{{- if and (contains "PRIVATE KEY" (index . 1)) (regexMatch (first .).patterns.key_header (index . 1)) }}yes{{ end -}}
{{- end -}}

{{/* Takes (list CONTEXT TEXT), and gives a JSON list. A third item is "python", or "by shape" to look for no names. */}}
{{- define "pilothouse.credentialsIn" -}}
{{- $ctx := first . }}{{ $text := index . 1 }}{{ $lower := lower $text }}{{ $patterns := $ctx.patterns }}{{ $found := list -}}
{{- range $ctx.known }}{{ if contains . $text }}{{ $found = append $found . }}{{ end }}{{ end -}}
{{- range $shape := $patterns.shapes -}}
  {{- $worthTrying := false }}{{ range $shape.words }}{{ if contains . $lower }}{{ $worthTrying = true }}{{ end }}{{ end -}}
  {{- if not $worthTrying }}{{ continue }}{{ end -}}
  {{- range regexFindAll $shape.pattern $text -1 -}}
    {{- $secret := regexReplaceAll $shape.pattern . "${1}" -}}
    {{- if not (regexMatch $patterns.placeholder $secret) }}{{ $found = append $found $secret }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- /* Helm compiles a pattern for each use, and these are long. */ -}}
{{- $kind := slice . 2 | join "" -}}
{{- if and (ne $kind "by shape") (regexMatch "secret|pass|token|key|auth|pat|credential|dsn|webhook" $lower) -}}
  {{- range $pattern := eq $kind "python" | ternary $patterns.python_assignments $patterns.assignments }}{{ range regexFindAll $pattern $text -1 -}}
    {{- $pair := regexReplaceAll $pattern . "${1}=${2}" }}{{ $parts := splitn "=" 2 $pair }}{{ $value := trimAll "'\"" $parts._1 -}}
    {{- $bare := print $parts._0 "=" $value -}}
    {{- if and (eq $kind "python") (regexMatch $patterns.python_words $bare) (not (regexMatch $patterns.always (lower $bare))) }}{{ continue }}{{ end -}}
    {{- if and (not (regexMatch $patterns.code $pair)) (not (regexMatch $patterns.placeholder $value)) (include "pilothouse.isCredential" (list $ctx $parts._0 $value)) }}{{ $found = append $found $value }}{{ end -}}
  {{- end }}{{ end -}}
{{- end -}}
{{- toJson $found -}}
{{- end -}}

{{/* Takes (list CONTEXT WORDS), and gives a JSON list. An override of a setting stays, as `resolve()` acts on it. */}}
{{- define "pilothouse.maskedArguments" -}}
{{- $ctx := first . }}{{ $masked := list }}{{ $previous := "" -}}
{{- range $given := last . -}}
  {{- $word := include "pilothouse.text" $given }}{{ $parts := splitn "=" 2 $word }}{{ $value := $parts._1 | default "" | trimAll "'\"" -}}
  {{- if hasKey ($ctx.overrideKeys | default dict) (trimAll "+~ " $parts._0) -}}
  {{- else if and $value (include "pilothouse.isCredential" (list $ctx $parts._0 $value)) -}}
    {{- $word = print $parts._0 "=[redacted]" -}}
  {{- else if or (include "pilothouse.holdsKey" (list $ctx $word)) (and (hasPrefix "-" $previous) (not (contains "=" $previous)) (not (hasPrefix "--" $word)) (include "pilothouse.isCredential" (list $ctx $previous $word))) -}}
    {{- $word = "[redacted]" -}}
  {{- else -}}
    {{- /* The key stays, even if a weak password is a word of it. */ -}}
    {{- $key := regexFind `^[+~]*[\w.-]+=` $word -}}
    {{- range include "pilothouse.credentialsIn" (list $ctx $word) | fromJsonArray -}}
      {{- $kept := regexMatch `^[a-z_]+$` . | ternary $key "" -}}
      {{- $word = trimPrefix $kept $word | replace . "[redacted]" | print $kept -}}
    {{- end -}}
  {{- end -}}
  {{- $masked = append $masked $word }}{{ $previous = include "pilothouse.text" $given -}}
{{- end -}}
{{- toJson $masked -}}
{{- end -}}
