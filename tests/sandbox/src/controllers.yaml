# The rights of a lean control plane's controllers and scheduler: all but to write Events.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: controllers}
rules:
  - {apiGroups: ["*"], resources: ["*"], verbs: [get, list, watch, delete]}
  - apiGroups: [apps, policy, discovery.k8s.io, storage.k8s.io]
    resources: ["*"]
    verbs: ["*"]
  - apiGroups: [""]
    resources: [pods, pods/binding, nodes, persistentvolumes, persistentvolumeclaims, "*/status"]
    verbs: ["*"]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: controllers}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: controllers}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: controllers}]
