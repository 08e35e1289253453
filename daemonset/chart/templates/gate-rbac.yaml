{{- if include "lastcall.hasGate" . -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: lastcall-gate
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "lastcall.gateLabels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: lastcall-gate
  labels:
    {{- include "lastcall.gateLabels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, patch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations]
    resourceNames: [lastcall]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: lastcall-gate
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "lastcall.gateLabels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [lastcall-gate]
    verbs: [get, patch]
  # RBAC cannot limit a create to one name; the admission policy does.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  # There is no such pod. Its dry-run eviction shows whether the API server reaches the gate.
  - apiGroups: [""]
    resources: [pods/eviction]
    resourceNames: [lastcall-gate-probe]
    verbs: [create]
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: lastcall-gate
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
  labels:
    {{- include "lastcall.gateLabels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: lastcall-gate
subjects:
  - kind: ServiceAccount
    name: lastcall-gate
    namespace: {{ $.Release.Namespace }}
{{- end }}
{{- end }}
