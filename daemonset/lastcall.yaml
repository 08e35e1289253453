# Rendered from chart/ by daemonset/render. Set the image to one that you have built and pushed.
---
# Source: lastcall/templates/namespace.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: lastcall
  labels:
    app.kubernetes.io/name: lastcall
    app.kubernetes.io/version: "0.1.0"
    # Only this level admits a pod on the host network.
    pod-security.kubernetes.io/enforce: privileged

---
# Source: lastcall/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: lastcall
  namespace: lastcall
  labels:
    app.kubernetes.io/name: lastcall
    app.kubernetes.io/version: "0.1.0"
---
# Source: lastcall/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: lastcall
  labels:
    app.kubernetes.io/name: lastcall
    app.kubernetes.io/version: "0.1.0"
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
---
# Source: lastcall/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: lastcall
  labels:
    app.kubernetes.io/name: lastcall
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: lastcall
subjects:
  - kind: ServiceAccount
    name: lastcall
    namespace: lastcall
---
# Source: lastcall/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: lastcall
  namespace: lastcall
  labels:
    app.kubernetes.io/name: lastcall
    app.kubernetes.io/version: "0.1.0"
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [lastcall-survey]
    verbs: [get, list, watch, patch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [lastcall-survey]
    verbs: [get, patch]
  # RBAC cannot limit a create to one name; the admission policy does.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
# Source: lastcall/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: lastcall
  namespace: lastcall
  labels:
    app.kubernetes.io/name: lastcall
    app.kubernetes.io/version: "0.1.0"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: lastcall
subjects:
  - kind: ServiceAccount
    name: lastcall
    namespace: lastcall

---
# Source: lastcall/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: lastcall
  namespace: lastcall
  labels:
    app.kubernetes.io/name: lastcall
    app.kubernetes.io/version: "0.1.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: lastcall
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 25%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: lastcall
        app.kubernetes.io/version: 0.1.0
      annotations:
        cluster-autoscaler.kubernetes.io/enable-ds-eviction: "false"
    spec:
      serviceAccountName: lastcall
      priorityClassName: system-node-critical
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: eks.amazonaws.com/compute-type
                operator: NotIn
                values:
                - fargate
                - hybrid
                - auto
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: lastcall
          image: "lastcall:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [run]
          # Variables rather than flags, so that `lastcall check` in this container has the same settings.
          env:
            - name: LASTCALL_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: LASTCALL_ASSIST
              value: "true"
            - name: LASTCALL_DRY_RUN
              value: "false"
            - name: LASTCALL_LISTEN
              value: "0.0.0.0:9742"
          ports:
            - name: http
              containerPort: 9742
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 6
          resources:
            limits:
              memory: 256Mi
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError

---
# Source: lastcall/templates/policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: lastcall
  labels:
    app.kubernetes.io/name: lastcall
    app.kubernetes.io/version: "0.1.0"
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
      expression: request.userInfo.username == 'system:serviceaccount:lastcall:lastcall'
  variables:
    - name: node
      expression: request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue('')
    - name: resource
      expression: "request.resource.resource + (request.?subResource.orValue('') == '' ? '' : '/' + request.subResource)"
    - name: isPodUpdate
      expression: variables.resource == 'pods' && request.operation == 'UPDATE'
    - name: metadataBefore
      expression: dyn(oldObject).?metadata.orValue({})
    - name: metadataAfter
      expression: dyn(object).?metadata.orValue({})
    - name: metadata
      expression: >-
        variables.metadataBefore.filter(key, !(key in variables.metadataAfter)) +
        variables.metadataAfter.filter(key, !(key in variables.metadataBefore) ||
        variables.metadataBefore[key] != variables.metadataAfter[key])
    - name: labelsBefore
      expression: dyn(oldObject).metadata.?labels.orValue({})
    - name: labelsAfter
      expression: dyn(object).metadata.?labels.orValue({})
    - name: labels
      expression: >-
        variables.labelsBefore.filter(key, !(key in variables.labelsAfter)) +
        variables.labelsAfter.filter(key, !(key in variables.labelsBefore) ||
        variables.labelsBefore[key] != variables.labelsAfter[key])
    - name: annotationsBefore
      expression: dyn(oldObject).metadata.?annotations.orValue({})
    - name: annotationsAfter
      expression: dyn(object).metadata.?annotations.orValue({})
    - name: annotations
      expression: >-
        variables.annotationsBefore.filter(key, !(key in variables.annotationsAfter)) +
        variables.annotationsAfter.filter(key, !(key in variables.annotationsBefore) ||
        variables.annotationsBefore[key] != variables.annotationsAfter[key])
    - name: specBefore
      expression: dyn(oldObject).?spec.orValue({})
    - name: specAfter
      expression: dyn(object).?spec.orValue({})
    - name: spec
      expression: >-
        variables.specBefore.filter(key, !(key in variables.specAfter)) +
        variables.specAfter.filter(key, !(key in variables.specBefore) ||
        variables.specBefore[key] != variables.specAfter[key])
    - name: statusBefore
      expression: dyn(oldObject).?status.orValue({})
    - name: statusAfter
      expression: dyn(object).?status.orValue({})
    - name: status
      expression: >-
        variables.statusBefore.filter(key, !(key in variables.statusAfter)) +
        variables.statusAfter.filter(key, !(key in variables.statusBefore) ||
        variables.statusBefore[key] != variables.statusAfter[key])
    # The API server itself writes the fields that are left out here.
    - name: fields
      expression: variables.metadata.filter(key, !(key in ['managedFields', 'resourceVersion', 'generation']))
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
      message: an agent needs a token that is bound to its pod, and so names its node
      expression: request.operation == 'CREATE' || variables.node != ''
    - reason: Forbidden
      message: an agent may change only its own Node
      expression: variables.resource != 'nodes' || request.name == variables.node
    - reason: Forbidden
      message: on its Node, an agent may change only the cordon and its own labels and annotations
      expression: >-
        variables.resource != 'nodes' ||
        variables.spec.all(key, key == 'unschedulable') &&
        variables.fields.all(key, key in ['labels', 'annotations']) &&
        variables.labels.all(key,
        key in ['lastcall/instance-id', 'node.kubernetes.io/exclude-from-external-load-balancers']) &&
        variables.annotations.all(key, key == 'lastcall/state' || key.startsWith('lastcall/notice-') ||
        key == 'lastcall/drain' && !(key in variables.annotationsAfter))
    - reason: Forbidden
      message: of a Node's status, an agent may change only its own Node's LastcallDrained condition
      expression: >-
        variables.resource != 'nodes/status' ||
        request.name == variables.node && variables.fields == [] && variables.spec == [] &&
        variables.status.all(key, key == 'conditions') &&
        dyn(oldObject).?status.?conditions.orValue([]).filter(condition, condition.type != 'LastcallDrained') ==
        dyn(object).?status.?conditions.orValue([]).filter(condition, condition.type != 'LastcallDrained')
    - reason: Forbidden
      message: an agent may change or delete only the pods on its own node
      expression: >-
        !(variables.resource in ['pods', 'pods/status']) || dyn(oldObject).spec.?nodeName.orValue('') == variables.node
    - reason: Forbidden
      message: of a pod's status, an agent may only set the DisruptionTarget condition
      expression: >-
        variables.resource != 'pods/status' ||
        variables.fields == [] && variables.spec == [] && variables.status.all(key, key == 'conditions') &&
        dyn(oldObject).?status.?conditions.orValue([]).filter(condition, condition.type != 'DisruptionTarget') ==
        dyn(object).?status.?conditions.orValue([]).filter(condition, condition.type != 'DisruptionTarget') &&
        dyn(object).?status.?conditions.orValue([]).exists(condition,
        condition.type == 'DisruptionTarget' && condition.status == 'True')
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
      expression: "!(variables.resource in ['configmaps', 'leases']) || object.metadata.name in ['lastcall-survey']"
    - reason: Forbidden
      message: an agent's Events must name lastcall as their source
      expression: variables.resource != 'events' || dyn(object).?source.?component.orValue('') == 'lastcall'
---
# Source: lastcall/templates/policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: lastcall
  labels:
    app.kubernetes.io/name: lastcall
    app.kubernetes.io/version: "0.1.0"
spec:
  policyName: lastcall
  validationActions: [Deny]
