{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: lastcall-dashboard
  namespace: {{ .Release.Namespace }}
  labels:
    {{- merge (include "lastcall.labels" . | fromYaml) (.Values.dashboard.labels | default dict) | toYaml | nindent 4 }}
data:
  lastcall.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
