# Rendered from chart/ by daemonset/render. A release's copy names its image; in a checkout's, set one that you have pushed.
---
# Source: lastcall/templates/namespace.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: lastcall
  # Only the level `privileged` admits a pod on the host network.
  labels:
    app.kubernetes.io/name: lastcall
    app.kubernetes.io/version: 0.1.0
    pod-security.kubernetes.io/enforce: privileged

---
# Source: lastcall/templates/gate-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: lastcall-gate
  namespace: lastcall
  labels:
    app.kubernetes.io/name: lastcall-gate
    app.kubernetes.io/version: 0.1.0
---
# Source: lastcall/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: lastcall
  namespace: lastcall
  labels:
    app.kubernetes.io/name: lastcall
    app.kubernetes.io/version: 0.1.0
---
# Source: lastcall/templates/gate-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: lastcall-gate
  labels:
    app.kubernetes.io/name: lastcall-gate
    app.kubernetes.io/version: 0.1.0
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
# Source: lastcall/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: lastcall
  labels:
    app.kubernetes.io/name: lastcall
    app.kubernetes.io/version: 0.1.0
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
# Source: lastcall/templates/gate-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: lastcall-gate
  labels:
    app.kubernetes.io/name: lastcall-gate
    app.kubernetes.io/version: 0.1.0
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: lastcall-gate
subjects:
  - kind: ServiceAccount
    name: lastcall-gate
    namespace: lastcall
---
# Source: lastcall/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: lastcall
  labels:
    app.kubernetes.io/name: lastcall
    app.kubernetes.io/version: 0.1.0
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: lastcall
subjects:
  - kind: ServiceAccount
    name: lastcall
    namespace: lastcall
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: lastcall:nodes
---
# Source: lastcall/templates/gate-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: lastcall-gate
  namespace: lastcall
  labels:
    app.kubernetes.io/name: lastcall-gate
    app.kubernetes.io/version: 0.1.0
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
---
# Source: lastcall/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: lastcall
  namespace: lastcall
  labels:
    app.kubernetes.io/name: lastcall
    app.kubernetes.io/version: 0.1.0
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [lastcall-survey]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [lastcall-history-0, lastcall-history-1, lastcall-history-2, lastcall-history-3, lastcall-history-4, lastcall-history-5, lastcall-history-6, lastcall-history-7]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [lastcall-pause]
    verbs: [get, list, watch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [lastcall-load-balancers, lastcall-checks, lastcall-recheck]
    verbs: [get, patch]
  # RBAC cannot limit a create to one name; the admission policy does.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
---
# Source: lastcall/templates/gate-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: lastcall-gate
  namespace: lastcall
  labels:
    app.kubernetes.io/name: lastcall-gate
    app.kubernetes.io/version: 0.1.0
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: lastcall-gate
subjects:
  - kind: ServiceAccount
    name: lastcall-gate
    namespace: lastcall

---
# Source: lastcall/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: lastcall
  namespace: lastcall
  labels:
    app.kubernetes.io/name: lastcall
    app.kubernetes.io/version: 0.1.0
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: lastcall
subjects:
  - kind: ServiceAccount
    name: lastcall
    namespace: lastcall
  - apiGroup: rbac.authorization.k8s.io
    kind: Group
    name: lastcall:nodes

---
# Source: lastcall/templates/gate.yaml
apiVersion: v1
kind: Service
metadata:
  name: lastcall-gate
  namespace: lastcall
  labels:
    app.kubernetes.io/name: lastcall-gate
    app.kubernetes.io/version: 0.1.0
spec:
  selector:
    app.kubernetes.io/name: lastcall-gate
  ports:
    - name: https
      port: 443
      targetPort: https
---
# Source: lastcall/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: lastcall
  namespace: lastcall
  labels:
    app.kubernetes.io/name: lastcall
    app.kubernetes.io/version: 0.1.0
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
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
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

---
# Source: lastcall/templates/gate.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lastcall-gate
  namespace: lastcall
  labels:
    app.kubernetes.io/name: lastcall-gate
    app.kubernetes.io/version: 0.1.0
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: lastcall-gate
  strategy:
    rollingUpdate:
      maxSurge: 100%
      # On the host network, a new pod may need an old one's port.
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: lastcall-gate
        app.kubernetes.io/version: 0.1.0
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
    spec:
      serviceAccountName: lastcall-gate
      hostNetwork: false
      # It calls only the API server, and that by its address.
      dnsPolicy: Default
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - podAffinityTerm:
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: lastcall-gate
              topologyKey: kubernetes.io/hostname
            weight: 100
          - podAffinityTerm:
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: lastcall-gate
              topologyKey: topology.kubernetes.io/zone
            weight: 50
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: gate
          image: "lastcall:0.1.0"
          imagePullPolicy: IfNotPresent
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          args: [gate, "--admission-listen=:9443"]
          ports:
            - name: https
              containerPort: 9443
          livenessProbe:
            httpGet:
              scheme: HTTPS
              path: /healthz
              port: https
            periodSeconds: 10
            timeoutSeconds: 2
            failureThreshold: 6
          readinessProbe:
            httpGet:
              scheme: HTTPS
              path: /readyz
              port: https
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 3
          resources:
            limits:
              memory: 128Mi
            requests:
              cpu: 10m
              memory: 16Mi
---
# Source: lastcall/templates/gate.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: lastcall
  labels:
    app.kubernetes.io/name: lastcall-gate
    app.kubernetes.io/version: 0.1.0
webhooks:
  - name: gate.lastcall.lastcall
    # The gate adds caBundle and service.path, which an upgrade or a sync then leaves alone.
    clientConfig:
      service:
        name: lastcall-gate
        namespace: lastcall
        port: 443
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods/eviction]
        operations: [CREATE]
    matchConditions:
      # An agent marks its evictions, since a systemd host may have any identity.
      - name: not-marked-to-skip
        expression: "!has(object.metadata.annotations) || !('lastcall/skip-gate' in object.metadata.annotations)"
      - name: not-from-an-agent
        expression: >-
          request.name == 'lastcall-gate-probe' ||
          !(request.userInfo.username == 'system:serviceaccount:lastcall:lastcall' || 'lastcall:nodes' in request.userInfo.groups || 'lastcall-hosts' in request.userInfo.groups)
    admissionReviewVersions: [v1]
    sideEffects: NoneOnDryRun
    failurePolicy: Ignore
    timeoutSeconds: 3

---
# Source: lastcall/templates/gate-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: lastcall-gate
  labels:
    app.kubernetes.io/name: lastcall-gate
    app.kubernetes.io/version: 0.1.0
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
      expression: request.userInfo.username == 'system:serviceaccount:lastcall:lastcall-gate'
  variables:
    - name: metadataBefore
      expression: dyn(oldObject).?metadata.orValue({})
    - name: metadataAfter
      expression: dyn(object).?metadata.orValue({})
    - name: metadata
      expression: >-
        variables.metadataBefore.filter(key, !(key in variables.metadataAfter)) +
        variables.metadataAfter.filter(key, !(key in variables.metadataBefore) ||
        variables.metadataBefore[key] != variables.metadataAfter[key])
    - name: annotationsBefore
      expression: dyn(oldObject).metadata.?annotations.orValue({})
    - name: annotationsAfter
      expression: dyn(object).metadata.?annotations.orValue({})
    - name: annotations
      expression: >-
        variables.annotationsBefore.filter(key, !(key in variables.annotationsAfter)) +
        variables.annotationsAfter.filter(key, !(key in variables.annotationsBefore) ||
        variables.annotationsBefore[key] != variables.annotationsAfter[key])
    - name: webhookBefore
      expression: dyn(oldObject).?webhooks[?0].orValue({})
    - name: webhookAfter
      expression: dyn(object).?webhooks[?0].orValue({})
    - name: webhook
      expression: >-
        variables.webhookBefore.filter(key, !(key in variables.webhookAfter)) +
        variables.webhookAfter.filter(key, !(key in variables.webhookBefore) ||
        variables.webhookBefore[key] != variables.webhookAfter[key])
    - name: clientBefore
      expression: dyn(oldObject).?webhooks[?0].?clientConfig.orValue({})
    - name: clientAfter
      expression: dyn(object).?webhooks[?0].?clientConfig.orValue({})
    - name: client
      expression: >-
        variables.clientBefore.filter(key, !(key in variables.clientAfter)) +
        variables.clientAfter.filter(key, !(key in variables.clientBefore) ||
        variables.clientBefore[key] != variables.clientAfter[key])
    - name: serviceBefore
      expression: dyn(oldObject).?webhooks[?0].?clientConfig.?service.orValue({})
    - name: serviceAfter
      expression: dyn(object).?webhooks[?0].?clientConfig.?service.orValue({})
    - name: service
      expression: >-
        variables.serviceBefore.filter(key, !(key in variables.serviceAfter)) +
        variables.serviceAfter.filter(key, !(key in variables.serviceBefore) ||
        variables.serviceBefore[key] != variables.serviceAfter[key])
    - name: fields
      expression: variables.metadata.filter(key, !(key in ['managedFields', 'resourceVersion', 'generation']))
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
# Source: lastcall/templates/policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: lastcall
  labels:
    app.kubernetes.io/name: lastcall
    app.kubernetes.io/version: 0.1.0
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
      expression: request.userInfo.username == 'system:serviceaccount:lastcall:lastcall' || 'lastcall:nodes' in request.userInfo.groups
  variables:
    - name: node
      expression: "request.userInfo.?extra[?'authentication.kubernetes.io/node-name'][?0].orValue(request.userInfo.username.startsWith('lastcall:node:') ? request.userInfo.username.substring(14) : '')"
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
    - name: fields
      expression: variables.metadata.filter(key, !(key in ['managedFields', 'resourceVersion', 'generation']))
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
      message: an agent may change only its own Node
      expression: variables.resource != 'nodes' || request.name == variables.node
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
        object.metadata.name in ['lastcall-survey', 'lastcall-load-balancers', 'lastcall-checks', 'lastcall-recheck']
    - reason: Forbidden
      message: an agent's Events must name lastcall as their source
      expression: variables.resource != 'events' || dyn(object).?source.?component.orValue('') == 'lastcall'
---
# Source: lastcall/templates/gate-policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: lastcall-gate
  labels:
    app.kubernetes.io/name: lastcall-gate
    app.kubernetes.io/version: 0.1.0
spec:
  policyName: lastcall-gate
  validationActions: [Deny]

---
# Source: lastcall/templates/policy.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: lastcall
  labels:
    app.kubernetes.io/name: lastcall
    app.kubernetes.io/version: 0.1.0
spec:
  policyName: lastcall
  validationActions: [Deny]
