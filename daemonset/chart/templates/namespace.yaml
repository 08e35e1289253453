{{- if .Values.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ .Release.Namespace }}
  labels:
    {{- include "lastcall.labels" . | nindent 4 }}
    # Only this level admits a pod on the host network.
    pod-security.kubernetes.io/enforce: {{ ternary "privileged" "restricted" (or .Values.hostNetwork (eq true ((.Values.gate).hostNetwork | default false))) }}
{{- end }}
