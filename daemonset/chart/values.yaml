image:
  # A published chart names its release's image. From a checkout, build the Dockerfile, push it, and name it here.
  repository: lastcall
  # Empty means the chart's appVersion.
  tag: ""
  # sha256:HEX. With one, the tag is only a label.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets, beside those of imagePullSecrets.
  pullSecrets: []
# Each is {name: SECRET}.
imagePullSecrets: []

# On every object and pod. They never replace the chart's own labels, and are in no selector.
commonLabels: {}

serviceAccount:
  # On the agents' ServiceAccount. The gate has its own, which needs no AWS rights.
  annotations: {}

# The flags of `lastcall run`. An empty value leaves the agent's default, which `lastcall run --help` shows.
queueUrl: ""
lifecycleHook: ""
launchHook: ""
drainTimeout: ""
surgeTimeout: ""
minAvailable: ""
endpointHold: ""
targetGroups: []
nlbHold: ""
maintenanceLead: ""
onRebalance: ""
maxRebalancing: ""
assist: true
dryRun: false
clusterName: ""
logFormat: ""
logLevel: ""

# Holds other drainers' evictions until the pods have moved. See docs/other-drainers.md.
gate:
  # It is also left out with `assist: false` or `dryRun: true`.
  enabled: true
  replicas: 2
  # The control plane must be allowed to reach this port.
  port: 9443
  # For a managed control plane that cannot reach the pods' network, as on EKS with an overlay.
  hostNetwork: false
  # With a class, its replacement on a full cluster would preempt an app's pod.
  priorityClassName: ""
  resources:
    requests:
      cpu: 10m
      memory: 16Mi
    limits:
      memory: 128Mi
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []
  affinity:
    podAntiAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          podAffinityTerm:
            topologyKey: kubernetes.io/hostname
            labelSelector:
              matchLabels:
                app.kubernetes.io/name: lastcall-gate
        - weight: 50
          podAffinityTerm:
            topologyKey: topology.kubernetes.io/zone
            labelSelector:
              matchLabels:
                app.kubernetes.io/name: lastcall-gate
  podLabels: {}
  podAnnotations: {}

webhook:
  # A Secret with the key `url` and, if needed, `headers` (one NAME: VALUE a line).
  secretName: ""
  # A Jinja template for the JSON that is posted.
  template: ""

aws:
  # For IRSA. EKS Pod Identity and instance profiles need nothing here.
  roleArn: ""
  # Empty means the instance's own region.
  region: ""

admissionPolicy:
  # Confines each agent to its own Node and pods, and it and the gate to the fields that they write. Needs Kubernetes 1.30.
  enabled: true
  # Confines evictions too. The API server then goes through a namespace's pods for each eviction there, which
  # takes about 0.4 s for 1,000 pods.
  confineEvictions: false

# A pod off the host network reaches IMDS only if the instance's hop limit is 2 or more.
hostNetwork: true
# The node's resolver keeps working while cluster DNS is being moved. A webhook inside the cluster needs
# ClusterFirstWithHostNet.
dnsPolicy: Default
# For /healthz, /readyz and /metrics. "::" suits IPv6 clusters; 127.0.0.1 needs the host network.
listenAddress: 0.0.0.0
port: 9742

podMonitor:
  enabled: false
  interval: 30s
  labels: {}

# The alerts in files/alerts.yaml. They need the labels that the PodMonitor gives.
prometheusRule:
  enabled: false
  labels: {}

# files/dashboard.json as a ConfigMap, with the label that Grafana's sidecar looks for.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

resources:
  requests:
    cpu: 10m
    memory: 32Mi
  # No CPU limit: a drain is a short burst against a deadline.
  limits:
    memory: 256Mi

# See docs/consul.md. Off unless the address is set.
consul:
  address: ""
  # A Secret with the key `token`.
  tokenSecret: ""
  # A Secret with the CA's certificate under the key `tls.crt`.
  caSecret: ""
  serverName: ""
  buffer: ""

priorityClassName: system-node-critical
# The DaemonSet's: {type: OnDelete}, or {rollingUpdate: {maxUnavailable: N}}. maxSurge must be 0.
updateStrategy: {}
# For a rolling update where updateStrategy gives none.
maxUnavailable: 25%
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        # These EKS nodes are not instances in your own Auto Scaling groups.
        - matchExpressions:
            - key: eks.amazonaws.com/compute-type
              operator: NotIn
              values: [fargate, hybrid, auto]

podLabels: {}
podAnnotations: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# For `helm template`. With `helm install`, use --create-namespace.
createNamespace: false
