{{- if .Values.admissionPolicy.enabled }}
{{- if semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version }}
{{- fail "the admission policy needs Kubernetes 1.30; set admissionPolicy.enabled=false to go without it" }}
{{- end -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: lastcall
  labels:
    {{- include "lastcall.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes, nodes/status, pods/status]
        operations: [UPDATE]
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [UPDATE, DELETE]
      - apiGroups: ["", coordination.k8s.io]
        apiVersions: [v1]
        resources: [configmaps, leases, events]
        operations: [CREATE]
  matchConditions:
    - name: from-an-agent
      expression: {{ include "lastcall.isAgent" . }}
  variables:
    - name: node
      expression: {{ include "lastcall.callerNode" . | quote }}
    - name: resource
      expression: "request.resource.resource + (request.?subResource.orValue('') == '' ? '' : '/' + request.subResource)"
    - name: isPodUpdate
      expression: variables.resource == 'pods' && request.operation == 'UPDATE'
    {{- include "lastcall.changes" (list "metadata" "?metadata") | nindent 4 }}
    {{- include "lastcall.changes" (list "labels" "metadata.?labels") | nindent 4 }}
    {{- include "lastcall.changes" (list "annotations" "metadata.?annotations") | nindent 4 }}
    {{- include "lastcall.changes" (list "spec" "?spec") | nindent 4 }}
    {{- include "lastcall.changes" (list "status" "?status") | nindent 4 }}
    {{- include "lastcall.changedFields" . | nindent 4 }}
    - name: conditionsBefore
      expression: dyn(oldObject).?status.?conditions.orValue([])
    - name: conditionsAfter
      expression: dyn(object).?status.?conditions.orValue([])
    - name: conditionsRemoved
      expression: variables.conditionsBefore.filter(condition, !(condition in variables.conditionsAfter))
    - name: conditionsAdded
      expression: variables.conditionsAfter.filter(condition, !(condition in variables.conditionsBefore))
    - name: ownersBefore
      expression: dyn(oldObject).metadata.?ownerReferences.orValue([])
    - name: ownersAfter
      expression: dyn(object).metadata.?ownerReferences.orValue([])
    - name: owners
      expression: >-
        variables.ownersBefore.filter(owner, !(owner in variables.ownersAfter)) +
        variables.ownersAfter.filter(owner, !(owner in variables.ownersBefore))
  validations:
    - reason: Forbidden
      message: an agent needs an identity that names its node, such as a token that is bound to its pod
      expression: request.operation == 'CREATE' || variables.node != ''
    - reason: Forbidden
      {{- if .Values.queueUrl }}
      message: on another Node, an agent may only add lastcall/notice-* annotations
      expression: >-
        variables.resource != 'nodes' || request.name == variables.node ||
        variables.spec == [] && variables.fields.all(key, key == 'annotations') &&
        variables.annotations.all(key, key.startsWith('lastcall/notice-') && !(key in variables.annotationsBefore))
      {{- else }}
      message: an agent may change only its own Node
      expression: variables.resource != 'nodes' || request.name == variables.node
      {{- end }}
    - reason: Forbidden
      message: on its Node, an agent may change only the cordon and its own labels and annotations
      expression: >-
        variables.resource != 'nodes' ||
        variables.spec.all(key, key == 'unschedulable') &&
        variables.fields.all(key, key in ['labels', 'annotations']) &&
        variables.labels.all(key,
        key in ['lastcall/instance-id', 'lastcall/load-balancer-request',
        'node.kubernetes.io/exclude-from-external-load-balancers']) &&
        variables.annotations.all(key, key in ['lastcall/state', 'lastcall/load-balancer-request'] ||
        key.startsWith('lastcall/notice-') ||
        key in ['lastcall/drain', 'lastcall/deadline'] && !(key in variables.annotationsAfter))
    - reason: Forbidden
      message: of a Node's status, an agent may change only its own Node's LastcallDrained condition
      expression: >-
        variables.resource != 'nodes/status' ||
        request.name == variables.node && variables.fields == [] && variables.spec == [] &&
        variables.status.all(key, key == 'conditions') &&
        variables.conditionsBefore.filter(condition, condition.type != 'LastcallDrained') ==
        variables.conditionsAfter.filter(condition, condition.type != 'LastcallDrained')
    - reason: Forbidden
      message: an agent may change or delete only the pods on its own node
      expression: >-
        !(variables.resource in ['pods', 'pods/status']) || dyn(oldObject).spec.?nodeName.orValue('') == variables.node
    - reason: Forbidden
      message: of a pod's status, an agent may only set DisruptionTarget, and set a ready pod not ready and back
      expression: >-
        variables.resource != 'pods/status' ||
        variables.fields == [] && variables.spec == [] && variables.status.all(key, key == 'conditions') &&
        size(variables.conditionsAdded) <= 1 &&
        variables.conditionsRemoved.all(old, variables.conditionsAdded.exists(new, new.type == old.type)) &&
        variables.conditionsAdded.all(new,
        new.type == 'DisruptionTarget' && new.status == 'True' ||
        new.type == 'Ready' && variables.conditionsRemoved.exists(old,
        old.status == 'True' && new.status == 'False' && new.?reason.orValue('') == 'LastcallEndpointHold' ||
        new.status == 'True' && old.?reason.orValue('') == 'LastcallEndpointHold'))
    - reason: Forbidden
      message: on a pod, an agent may only remove or restore its template's hash label, and change its own annotations
      expression: >-
        !variables.isPodUpdate ||
        variables.spec == [] && variables.fields.all(key, key in ['labels', 'annotations', 'ownerReferences']) &&
        variables.labels.all(key,
        key in ['pod-template-hash', 'rollouts-pod-template-hash'] &&
        !(key in variables.labelsBefore && key in variables.labelsAfter)) &&
        variables.annotations.all(key,
        key in ['lastcall/released', 'lastcall/detached-from-rollout', 'lastcall/leaving'] ||
        key == 'lastcall/eviction-request' && !(key in variables.annotationsAfter) ||
        key == 'cluster-autoscaler.kubernetes.io/safe-to-evict' &&
        ('lastcall/released' in variables.annotations || 'lastcall/detached-from-rollout' in variables.annotations))
    - reason: Forbidden
      message: of a pod's owners, an agent may add or remove only a Deployment or a Rollout that is not its controller
      expression: >-
        !variables.isPodUpdate ||
        variables.owners.all(owner,
        (owner.apiVersion + ' ' + owner.kind) in ['apps/v1 Deployment', 'argoproj.io/v1alpha1 Rollout'] &&
        !owner.?controller.orValue(false) && !owner.?blockOwnerDeletion.orValue(false))
    - reason: Forbidden
      message: an agent may create only the ConfigMaps and Leases that agents share
      expression: >-
        !(variables.resource in ['configmaps', 'leases']) ||
        variables.resource == 'configmaps' && object.metadata.name.matches('^lastcall-history-[0-7]$') ||
        object.metadata.name in ['lastcall-survey', 'lastcall-load-balancers', 'lastcall-checks', 'lastcall-recheck'{{ if .Values.consul.address }}, 'lastcall-consul'{{ end }}]
    - reason: Forbidden
      message: an agent's Events must name lastcall as their source
      expression: variables.resource != 'events' || dyn(object).?source.?component.orValue('') == 'lastcall'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: lastcall
  labels:
    {{- include "lastcall.labels" . | nindent 4 }}
spec:
  policyName: lastcall
  validationActions: [Deny]
{{- if .Values.admissionPolicy.confineEvictions }}
---
# An Eviction does not name a node, so each pod of its namespace is offered as a parameter until the name fits.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: lastcall-evictions
  labels:
    {{- include "lastcall.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  paramKind:
    apiVersion: v1
    kind: Pod
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods/eviction]
        operations: [CREATE]
  matchConditions:
    - name: from-an-agent
      expression: {{ include "lastcall.isAgent" . }}
    - name: the-evicted-pod
      expression: params.metadata.name == request.name
  variables:
    - name: node
      expression: {{ include "lastcall.callerNode" . | quote }}
  validations:
    - reason: Forbidden
      message: an agent may evict only the pods on its own node
      expression: variables.node != '' && params.spec.?nodeName.orValue('') == variables.node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: lastcall-evictions
  labels:
    {{- include "lastcall.labels" . | nindent 4 }}
spec:
  policyName: lastcall-evictions
  validationActions: [Deny]
  paramRef:
    selector: {}
    # The agent must hear 404 for a pod that has gone, even if it was the namespace's last.
    parameterNotFoundAction: Allow
{{- end }}
{{- else if .Values.admissionPolicy.confineEvictions }}
{{- fail "admissionPolicy.confineEvictions needs admissionPolicy.enabled" }}
{{- end }}
