{{- if and .Values.admissionPolicy.enabled (include "lastcall.hasGate" .) -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: lastcall-gate
  labels:
    {{- include "lastcall.gateLabels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: ["", admissionregistration.k8s.io]
        apiVersions: [v1]
        resources: [pods, validatingwebhookconfigurations]
        operations: [UPDATE]
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [secrets]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: from-the-gate
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:lastcall-gate'
  variables:
    {{- include "lastcall.changes" (list "metadata" "?metadata") | nindent 4 }}
    {{- include "lastcall.changes" (list "annotations" "metadata.?annotations") | nindent 4 }}
    {{- include "lastcall.changes" (list "webhook" "?webhooks[?0]") | nindent 4 }}
    {{- include "lastcall.changes" (list "client" "?webhooks[?0].?clientConfig") | nindent 4 }}
    {{- include "lastcall.changes" (list "service" "?webhooks[?0].?clientConfig.?service") | nindent 4 }}
    {{- include "lastcall.changedFields" . | nindent 4 }}
  validations:
    - reason: Forbidden
      message: on a pod, the gate may only set the annotation lastcall/eviction-request
      expression: >-
        request.resource.resource != 'pods' ||
        dyn(object).spec == dyn(oldObject).spec && variables.fields.all(key, key == 'annotations') &&
        variables.annotations.all(key, key == 'lastcall/eviction-request')
    - reason: Forbidden
      message: the gate may write only its own Secret, as an ordinary one
      expression: >-
        request.resource.resource != 'secrets' ||
        object.metadata.name == 'lastcall-gate' && dyn(object).?type.orValue('Opaque') == 'Opaque'
    - reason: Forbidden
      message: of its webhook configuration, the gate may change only caBundle and the path
      expression: >-
        request.resource.resource != 'validatingwebhookconfigurations' ||
        variables.fields == [] && size(dyn(object).?webhooks.orValue([])) == 1 &&
        variables.webhook.all(key, key == 'clientConfig') &&
        variables.client.all(key, key in ['caBundle', 'service']) && variables.service.all(key, key == 'path')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: lastcall-gate
  labels:
    {{- include "lastcall.gateLabels" . | nindent 4 }}
spec:
  policyName: lastcall-gate
  validationActions: [Deny]
{{- end }}
