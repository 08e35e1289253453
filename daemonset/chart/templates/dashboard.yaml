{{- if (.Values.dashboard).enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: lastcall-dashboard
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "lastcall.labelsOf" (list . "lastcall" .Values.dashboard.labels) | nindent 4 }}
data:
  lastcall.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
