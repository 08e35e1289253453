{{/*
`helm upgrade --reuse-values` takes the defaults of the chart that was installed, so a value that came later may be absent.
*/}}

{{/* Takes the root, the app's name and the object's own labels. Of two with one key, the earlier wins. */}}
{{- define "lastcall.labelsOf" -}}
{{- $root := index . 0 }}
{{- $ours := dict "app.kubernetes.io/name" (index . 1) "app.kubernetes.io/version" $root.Chart.AppVersion }}
{{- merge $ours (index . 2 | default dict) ($root.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{- define "lastcall.labels" -}}
{{- include "lastcall.labelsOf" (list . "lastcall" dict) }}
{{- end }}

{{- define "lastcall.gateLabels" -}}
{{- include "lastcall.labelsOf" (list . "lastcall-gate" dict) }}
{{- end }}

{{/* Empty where no agent would take up the gate's requests. */}}
{{- define "lastcall.hasGate" -}}
{{- if and (.Values.gate).enabled .Values.assist (not .Values.dryRun) }}true{{ end }}
{{- end }}

{{- define "lastcall.pullSecrets" }}
      {{- $names := .Values.image.pullSecrets | default list }}
      {{- range .Values.imagePullSecrets }}
      {{- $names = append $names .name }}
      {{- end }}
      {{- with uniq $names }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
{{- end }}

{{- define "lastcall.podSecurity" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
{{- end }}

{{/* What the agent's container and the gate's have in common. */}}
{{- define "lastcall.container" -}}
{{- $tagged := printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) -}}
image: {{ list $tagged .Values.image.digest | compact | join "@" | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* A CEL condition: the caller is an agent. */}}
{{- define "lastcall.isAgent" -}}
request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:lastcall' || 'lastcall:nodes' in request.userInfo.groups
{{- end }}

{{/* A CEL string: the node that the caller's token is bound to or that its name ends in, or '' if there is none. */}}
{{- define "lastcall.callerNode" -}}
request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue(request.userInfo.username.startsWith('lastcall:node:') ? request.userInfo.username.substring(14) : '')
{{- end }}

{{/*
CEL variables for the map at a path: NAMEBefore, NAMEAfter, and NAME for the keys that differ.
Rules list what may differ, so a field that Kubernetes adds later is closed from the start.
*/}}
{{- define "lastcall.changes" -}}
{{- $name := index . 0 }}{{ $path := index . 1 -}}
- name: {{ $name }}Before
  expression: dyn(oldObject).{{ $path }}.orValue({})
- name: {{ $name }}After
  expression: dyn(object).{{ $path }}.orValue({})
- name: {{ $name }}
  expression: >-
    variables.{{ $name }}Before.filter(key, !(key in variables.{{ $name }}After)) +
    variables.{{ $name }}After.filter(key, !(key in variables.{{ $name }}Before) ||
    variables.{{ $name }}Before[key] != variables.{{ $name }}After[key])
{{- end }}

{{/* The CEL variable `fields`: the metadata that has changed, less what the API server itself writes. */}}
{{- define "lastcall.changedFields" -}}
- name: fields
  expression: variables.metadata.filter(key, !(key in ['managedFields', 'resourceVersion', 'generation']))
{{- end }}
