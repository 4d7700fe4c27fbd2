{{/*
The keeper's program, as JSON: each module's path under /keeper, and its text.

shared/ holds symbolic links to the modules of the pod's package that the keeper imports, at the same paths as there.
Helm follows them, and `helm package` stores their contents. To share another module, add a link to it. It may import
only the standard library and other shared modules. Those in shared/probe/ also import torch, as only probe.py runs them.
*/}}
{{- define "keeper.program" -}}
{{- $program := dict }}
{{- range $path, $_ := .Files.Glob "{pilothouse_keeper/**.py,probe.py}" }}
{{- $_ := set $program $path ($.Files.Get $path) }}
{{- end }}
{{- range $path, $_ := .Files.Glob "shared/**.py" }}
{{- $text := $.Files.Get $path }}
{{- if hasPrefix "../" $text }}
{{- fail (printf "%s should be a symbolic link, but git checked it out as a text file. Clone with `git clone -c core.symlinks=true`, or install an archive made by `helm package`" $path) }}
{{- end }}
{{- $_ := set $program (trimPrefix "shared/" $path | printf "pilothouse_pod/%s") $text }}
{{- end }}
{{- toJson $program }}
{{- end -}}

{{- define "keeper.programVolume" -}}
- name: program
  configMap:
    name: pilothouse-keeper
    items:
      {{- range $path, $_ := include "keeper.program" . | fromJson }}
      - {key: {{ replace "/" "." $path }}, path: {{ $path }}}
      {{- end }}
{{- end -}}

{{/* Not empty if the keeper probes nodes. `helm upgrade --reuse-values` of an older release leaves `probe` unset. */}}
{{- define "keeper.probes" -}}
{{- if and (.Values.probe).enabled (not .Values.dryRun) }}true{{ end }}
{{- end -}}
