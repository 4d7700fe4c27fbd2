{{/* Settings that this engine would not read. */}}
{{- define "pilothouse.unsupported" -}}
{{- $reads := get (dict
  "smoke" "^(model(\\..*|Config)?|weights|tokens|seed|schedule|trustRemoteCode|export\\..*|precision|entrypoint|steps|.*BatchSize|sequenceLength|.*earningRate|warmupSteps|parallelism\\.[tp]p|data\\.(allowMock|paths|raw|chat|tokenizer|textField|separator|heldOut|maxBadRecords|pods)|validation\\.(interval|batches)|checkpoint\\..*|finetune\\..*)$"
  "custom" "^(model|modelConfig|precision|steps|tokens|globalBatchSize|sequenceLength|checkpoint\\.(folder|interval|takeOver))$") .run.engine -}}
{{- range $key, $value := .settings -}}
  {{- $off := or (not $value) (and (hasPrefix "parallelism." $key) (has (toString $value) (list "1" "None" "none"))) -}}
  {{- if or $off (regexMatch $reads $key) -}}
  {{- else if eq $.run.engine "custom" -}}
    {{- include "pilothouse.notice" (list $ "training.{} has no effect on the custom engine; pass it to your launcher in workload.arguments" $key) -}}
  {{- else -}}
    {{- include "pilothouse.refuse" (list $ "the smoke engine does not support training.{}; unset it, or use the bridge engine" $key) -}}
  {{- end -}}
{{- end -}}
{{- if and (eq .run.engine "custom") (not .values.workload_launcher) -}}
  {{- include "pilothouse.refuse" (list . "training.engine=custom runs your launcher alone, and none was given; add --set-file workload_launcher=FILE") -}}
{{- end -}}
{{- end -}}
