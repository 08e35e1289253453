{{- if include "lastcall.hasGate" . }}
{{- $gate := .Values.gate -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: lastcall-gate
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "lastcall.gateLabels" . | nindent 4 }}
spec:
  replicas: {{ $gate.replicas }}
  selector:
    matchLabels:
      app.kubernetes.io/name: lastcall-gate
  strategy:
    rollingUpdate:
      maxSurge: 100%
      # On the host network, a new pod may need an old one's port.
      maxUnavailable: {{ ternary 1 0 $gate.hostNetwork }}
  template:
    metadata:
      labels:
        {{- include "lastcall.labelsOf" (list . "lastcall-gate" $gate.podLabels) | nindent 8 }}
      annotations:
        {{- merge (dict "cluster-autoscaler.kubernetes.io/safe-to-evict" "true") ($gate.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: lastcall-gate
      {{- with $gate.priorityClassName }}
      priorityClassName: {{ . }}
      {{- end }}
      hostNetwork: {{ $gate.hostNetwork }}
      # It calls only the API server, and that by its address.
      dnsPolicy: Default
      enableServiceLinks: false
      {{- include "lastcall.pullSecrets" . }}
      {{- range $field := list "nodeSelector" "tolerations" "affinity" }}
      {{- with get $gate $field }}
      {{ $field }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      {{- include "lastcall.podSecurity" . | nindent 6 }}
      containers:
        - name: gate
          {{- include "lastcall.container" . | nindent 10 }}
          args: [gate, {{ printf "--admission-listen=%s:%v" (ternary "[::]" "" (eq .Values.listenAddress "::")) $gate.port | quote }}]
          {{- if or .Values.logFormat .Values.logLevel }}
          env:
            - name: LASTCALL_LOG_FORMAT
              value: {{ quote .Values.logFormat }}
            - name: LASTCALL_LOG_LEVEL
              value: {{ quote .Values.logLevel }}
          {{- end }}
          ports:
            - name: https
              containerPort: {{ $gate.port }}
          {{- range $probe, $path := dict "livenessProbe" "/healthz" "readinessProbe" "/readyz" }}
          {{ $probe }}:
            httpGet:
              scheme: HTTPS
              path: {{ $path }}
              port: https
            periodSeconds: {{ ternary 2 10 (eq $path "/readyz") }}
            timeoutSeconds: 2
            failureThreshold: {{ ternary 3 6 (eq $path "/readyz") }}
          {{- end }}
          {{- with $gate.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: lastcall-gate
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "lastcall.gateLabels" . | nindent 4 }}
spec:
  selector:
    app.kubernetes.io/name: lastcall-gate
  ports:
    - name: https
      port: 443
      targetPort: https
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: lastcall
  labels:
    {{- include "lastcall.gateLabels" . | nindent 4 }}
webhooks:
  - name: gate.lastcall.{{ .Release.Namespace }}
    # The gate adds caBundle and service.path, which an upgrade or a sync then leaves alone.
    clientConfig:
      service:
        name: lastcall-gate
        namespace: {{ .Release.Namespace }}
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
          !({{ include "lastcall.isAgent" . }} || 'lastcall-hosts' in request.userInfo.groups)
    admissionReviewVersions: [v1]
    sideEffects: NoneOnDryRun
    failurePolicy: Ignore
    timeoutSeconds: 3
{{- end }}
