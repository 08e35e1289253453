# The first release's defaults, which `helm upgrade --reuse-values` puts in place of today's.
image:
  repository: lastcall
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []
queueUrl: ""
lifecycleHook: ""
drainTimeout: ""
surgeTimeout: ""
minAvailable: ""
targetGroups: []
nlbHold: ""
maintenanceLead: ""
onRebalance: ""
assist: true
dryRun: false
logFormat: ""
logLevel: ""
webhook:
  secretName: ""
  template: ""
aws:
  roleArn: ""
  region: ""
admissionPolicy:
  enabled: true
  confineEvictions: false
hostNetwork: true
dnsPolicy: Default
listenAddress: 0.0.0.0
port: 9742
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
resources:
  requests:
    cpu: 10m
    memory: 32Mi
  limits:
    memory: 256Mi
consul:
  address: ""
  tokenSecret: ""
  caSecret: ""
  serverName: ""
  buffer: ""
priorityClassName: system-node-critical
maxUnavailable: 25%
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
              values: [fargate, hybrid, auto]
podLabels: {}
podAnnotations: {}
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
createNamespace: false
