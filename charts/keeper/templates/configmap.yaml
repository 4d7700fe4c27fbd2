apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "keeper.metadata" (list . "" .Release.Namespace) | nindent 2 }}
data:
  {{- (.Files.Glob "pilothouse_keeper/*.py").AsConfig | nindent 2 }}
