{{- $annotations := (.Values.serviceAccount).annotations | default dict }}
{{- with .Values.aws.roleArn }}
{{- $annotations = merge dict $annotations (dict "eks.amazonaws.com/role-arn" .) }}
{{- if ne . (get $annotations "eks.amazonaws.com/role-arn") }}
{{- fail "aws.roleArn and serviceAccount.annotations name different roles; set only one" }}
{{- end }}
{{- end -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: lastcall
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "lastcall.labels" . | nindent 4 }}
  {{- with $annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: lastcall
  labels:
    {{- include "lastcall.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [nodes/status, pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch, delete]
  - apiGroups: [""]
    resources: [pods/eviction, events]
    verbs: [create]
  - apiGroups: [""]
    resources: [services, replicationcontrollers]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [get]
  - apiGroups: [""]
    resources: [resourcequotas]
    verbs: [list]
  - apiGroups: [argoproj.io]
    resources: [rollouts]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [deployments, statefulsets, replicasets]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [daemonsets]
    verbs: [list]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [list, watch]
  - apiGroups: [elbv2.k8s.aws]
    resources: [targetgroupbindings]
    verbs: [list, watch]
  - apiGroups: [eks.amazonaws.com]
    resources: [targetgroupbindings]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: lastcall
  labels:
    {{- include "lastcall.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: lastcall
subjects:
  - kind: ServiceAccount
    name: lastcall
    namespace: {{ .Release.Namespace }}
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: lastcall:nodes
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: lastcall
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "lastcall.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [lastcall-survey{{ if .Values.consul.address }}, lastcall-consul{{ end }}]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [{{ range $index := until 8 }}{{ if $index }}, {{ end }}lastcall-history-{{ $index }}{{ end }}]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [lastcall-pause]
    verbs: [get, list, watch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [lastcall-load-balancers, lastcall-checks, lastcall-recheck{{ if .Values.consul.address }}, lastcall-consul{{ end }}]
    verbs: [get, patch]
  # RBAC cannot limit a create to one name; the admission policy does.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: lastcall
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "lastcall.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: lastcall
subjects:
  - kind: ServiceAccount
    name: lastcall
    namespace: {{ .Release.Namespace }}
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: lastcall:nodes
