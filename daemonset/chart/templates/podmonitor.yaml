{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: lastcall
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "lastcall.labelsOf" (list . "lastcall" .Values.podMonitor.labels) | nindent 4 }}
spec:
  # Gives job="lastcall", which the alert rules select.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: lastcall
  podMetricsEndpoints:
    - port: http
      interval: {{ .Values.podMonitor.interval }}
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
{{- if include "lastcall.hasGate" . }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: lastcall-gate
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "lastcall.labelsOf" (list . "lastcall-gate" .Values.podMonitor.labels) | nindent 4 }}
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: lastcall-gate
  podMetricsEndpoints:
    - port: https
      scheme: https
      interval: {{ .Values.podMonitor.interval }}
      # The gate's certificate is its own, and the scrape carries no secret.
      tlsConfig:
        insecureSkipVerify: true
{{- end }}
{{- end }}
