{{- if .Values.createNamespace }}
{{- $level := ternary "privileged" "restricted" (or .Values.hostNetwork (eq true ((.Values.gate).hostNetwork | default false))) -}}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ .Release.Namespace }}
  # Only the level `privileged` admits a pod on the host network.
  labels:
    {{- include "lastcall.labelsOf" (list . "lastcall" (dict "pod-security.kubernetes.io/enforce" $level)) | nindent 4 }}
{{- end }}
