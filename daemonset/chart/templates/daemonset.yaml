{{- $onLoopback := eq .Values.listenAddress "127.0.0.1" }}
{{- if and $onLoopback (or .Values.podMonitor.enabled (not .Values.hostNetwork)) }}
{{- fail "listenAddress 127.0.0.1 needs hostNetwork for the probes, and cannot be scraped by a PodMonitor" }}
{{- end }}
{{- if and .Values.webhook.template (not .Values.webhook.secretName) }}
{{- fail "webhook.template needs webhook.secretName, the Secret that holds the URL" }}
{{- end }}
{{- $settings := dict
  "AWS_REGION" .Values.aws.region
  "CONSUL_HTTP_ADDR" .Values.consul.address
  "CONSUL_TLS_SERVER_NAME" .Values.consul.serverName
  "CONSUL_HTTP_TOKEN_FILE" (and .Values.consul.tokenSecret "/consul/token")
  "CONSUL_CACERT" (and .Values.consul.caSecret "/consul/tls.crt")
  "LASTCALL_CONSUL_BUFFER" .Values.consul.buffer
  "LASTCALL_LISTEN" (printf "%s:%v" (replace "::" "[::]" .Values.listenAddress) .Values.port)
  "LASTCALL_QUEUE_URL" .Values.queueUrl
  "LASTCALL_LIFECYCLE_HOOK" .Values.lifecycleHook
  "LASTCALL_LAUNCH_HOOK" .Values.launchHook
  "LASTCALL_DRAIN_TIMEOUT" .Values.drainTimeout
  "LASTCALL_SURGE_TIMEOUT" .Values.surgeTimeout
  "LASTCALL_MIN_AVAILABLE" .Values.minAvailable
  "LASTCALL_ENDPOINT_HOLD" .Values.endpointHold
  "LASTCALL_TARGET_GROUP" (join "," .Values.targetGroups)
  "LASTCALL_NLB_HOLD" .Values.nlbHold
  "LASTCALL_MAINTENANCE_LEAD" .Values.maintenanceLead
  "LASTCALL_ON_REBALANCE" .Values.onRebalance
  "LASTCALL_MAX_REBALANCING" .Values.maxRebalancing
  "LASTCALL_ASSIST" .Values.assist
  "LASTCALL_DRY_RUN" .Values.dryRun
  "LASTCALL_CLUSTER_NAME" .Values.clusterName
  "LASTCALL_LOG_FORMAT" .Values.logFormat
  "LASTCALL_LOG_LEVEL" .Values.logLevel
  "LASTCALL_WEBHOOK_TEMPLATE" .Values.webhook.template
-}}
{{- $mounts := .Values.extraVolumeMounts | default list }}
{{- $volumes := .Values.extraVolumes | default list }}
{{- $consulFiles := list }}
{{- range $key, $secret := dict "token" .Values.consul.tokenSecret "tls.crt" .Values.consul.caSecret }}
{{- if $secret }}
{{- $consulFiles = append $consulFiles (dict "secret" (dict "name" $secret "items" (list (dict "key" $key "path" $key)))) }}
{{- end }}
{{- end }}
{{- if $consulFiles }}
{{- $mounts = append $mounts (dict "name" "consul" "mountPath" "/consul" "readOnly" true) }}
{{- $volumes = append $volumes (dict "name" "consul" "projected" (dict "sources" $consulFiles)) }}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: lastcall
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "lastcall.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: lastcall
  updateStrategy:
    {{- $type := (.Values.updateStrategy).type | default "RollingUpdate" }}
    type: {{ $type }}
    {{- if eq $type "RollingUpdate" }}
    {{- $rolling := (.Values.updateStrategy).rollingUpdate | default dict }}
    {{- if not (has (toString ($rolling.maxSurge | default 0)) (list "0" "0%")) }}
    {{- fail "updateStrategy.rollingUpdate.maxSurge must be 0, since a node must not have two agents" }}
    {{- end }}
    rollingUpdate:
      maxUnavailable: {{ $rolling.maxUnavailable | default .Values.maxUnavailable }}
    {{- end }}
  template:
    metadata:
      labels:
        {{- include "lastcall.labelsOf" (list . "lastcall" .Values.podLabels) | nindent 8 }}
      annotations:
        {{- merge (dict "cluster-autoscaler.kubernetes.io/enable-ds-eviction" "false") (.Values.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: lastcall
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ . }}
      {{- end }}
      hostNetwork: {{ .Values.hostNetwork }}
      dnsPolicy: {{ .Values.dnsPolicy }}
      enableServiceLinks: false
      {{- include "lastcall.pullSecrets" . }}
      {{- range $field := list "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $field }}
      {{ $field }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      {{- include "lastcall.podSecurity" . | nindent 6 }}
      containers:
        - name: lastcall
          {{- include "lastcall.container" . | nindent 10 }}
          args: [run]
          # Variables rather than flags, so that `lastcall check` in this container has the same settings.
          env:
            - name: LASTCALL_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            {{- range $name, $value := $settings }}
            {{- if and (not (kindIs "invalid" $value)) (toString $value) }}
            - name: {{ $name }}
              {{- /* Kubernetes would expand $(NAME). */}}
              value: {{ toString $value | replace "$" "$$" | quote }}
            {{- end }}
            {{- end }}
            {{- with .Values.webhook.secretName }}
            - name: LASTCALL_WEBHOOK_URL
              valueFrom:
                secretKeyRef:
                  name: {{ quote . }}
                  key: url
            - name: LASTCALL_WEBHOOK_HEADER
              valueFrom:
                secretKeyRef:
                  name: {{ quote . }}
                  key: headers
                  optional: true
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: {{ .Values.port }}
          {{- range $probe, $path := dict "livenessProbe" "/healthz" "readinessProbe" "/readyz" }}
          {{ $probe }}:
            httpGet:
              {{- if $onLoopback }}
              host: 127.0.0.1
              {{- end }}
              path: {{ $path }}
              port: http
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 6
          {{- end }}
          {{- with .Values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- with $mounts }}
          volumeMounts:
            {{- toYaml . | nindent 12 }}
          {{- end }}
      {{- with $volumes }}
      volumes:
        {{- toYaml . | nindent 8 }}
      {{- end }}
