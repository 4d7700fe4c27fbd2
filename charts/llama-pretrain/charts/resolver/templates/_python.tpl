{{/* training.plugin. Its text goes in allocation.plugin, or with a credential to the Secret. The setting becomes a digest.
spec/plugin.py checks what takes a parser. */}}
{{- define "pilothouse.python" -}}
{{- with include "pilothouse.text" .settings.plugin -}}
  {{- $text := trimPrefix "\ufeff" . | replace "\r\n" "\n" -}}
  {{- if contains "\x00" $text -}}
    {{- include "pilothouse.refuse" (list $ "training.plugin is binary or UTF-16; save it as UTF-8 text") -}}
  {{- else if regexMatch `^[-\pL\w.:/~\\ ]{1,1000}\.py\s*$` $text -}}
    {{- include "pilothouse.refuse" (list $ "training.plugin={} is a file's name and not its text; use --set-file, not --set" (trim $text)) -}}
  {{- else if gt (len $text) 50000 -}}
    {{- include "pilothouse.refuse" (list $ "training.plugin has {} bytes, and the limit is 50,000; put the rest on a mount, and import it" (len $text)) -}}
  {{- else if not (regexMatch `\b(configure|callbacks|forward_step)\b|import \*` $text) -}}
    {{- include "pilothouse.refuse" (list $ "training.plugin defines no hook; define configure(config), callbacks or forward_step at its top level") -}}
  {{- else if include "pilothouse.holdsCredential" (list $ $text "python") -}}
    {{- include "pilothouse.hideFiles" (list $ "plugin" (dict "plugin.py" $text)) -}}
  {{- else -}}
    {{- $_ := set $.allocation "plugin" $text -}}
  {{- end -}}
  {{- $_ := set $.allocation.settings "plugin" (include "pilothouse.pythonDigest" (list $ $text)) -}}
{{- end -}}
{{- end -}}

{{/* Takes (list CONTEXT TEXT). It leaves out the credentials, since anyone could test guesses against a digest. */}}
{{- define "pilothouse.pythonDigest" -}}
{{- $text := last . -}}
{{- range include "pilothouse.credentialsIn" (append . "python") | fromJsonArray }}{{ $text = replace . "" $text }}{{ end -}}
{{- sha256sum $text | trunc 12 -}}
{{- end -}}
