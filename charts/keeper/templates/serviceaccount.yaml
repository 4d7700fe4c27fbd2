apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "keeper.metadata" (list . "" .Release.Namespace) | nindent 2 }}
