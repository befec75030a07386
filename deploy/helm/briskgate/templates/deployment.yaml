{{- $name := include "briskgate.name" . }}
{{- $ownRedis := hasKey .Values.secrets.values "BRISKGATE_REDIS_URL" }}
{{- if and .Values.redis.bundled $ownRedis }}
{{- fail "secrets.values has BRISKGATE_REDIS_URL, so set redis.bundled=false." }}
{{- end }}
{{- if not (or .Values.redis.bundled $ownRedis .Values.secrets.existing) }}
{{- fail "Without a Redis, conversations would be lost with their pod. Put BRISKGATE_REDIS_URL in the secrets, or set redis.bundled=true." }}
{{- end }}
{{- $gpus := int .Values.gpu.count }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- $tolerations := .Values.tolerations }}
{{- if $gpus }}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpu.resource $gpus)) }}
{{- $tolerations = append $tolerations (dict "key" .Values.gpu.resource "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "briskgate.gateway" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 300 }}
  strategy:
    rollingUpdate: {{- toYaml .Values.rollingUpdate | nindent 6 }}
  selector:
    matchLabels: {{- include "briskgate.gateway" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "briskgate.gateway" . | nindent 8 }}
      annotations:
        checksum/settings: {{ list .Values.config .Values.secrets | toJson | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      enableServiceLinks: false # a Service named briskgate would set BRISKGATE_PORT to a URL
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .Values.drain.delaySeconds .Values.drain.graceSeconds 10 }}
      securityContext: {runAsUser: 10001, runAsGroup: 10001, fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      {{- with .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson $tolerations }}
      affinity: {{ toJson .Values.affinity }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname # replicas on one node share its memory bandwidth
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "briskgate.gateway" . | nindent 14 }}
      {{- $image := printf "%s:%v" .Values.image.repository (.Values.image.tag | default (printf "%s%s" .Chart.AppVersion (ternary "-cuda" "" (gt $gpus 0)))) }}
      {{- if .Values.modelCache.pull }}
      initContainers:
        - name: pull
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [pull, --config=/etc/briskgate/config.yaml]
          env:
            - {name: HOME, value: /tmp}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          envFrom:
            - secretRef: {name: {{ $name }}-values}
            {{- with .Values.secrets.existing }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext: {{- include "briskgate.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/briskgate, readOnly: true}
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
      {{- end }}
      containers:
        - name: gateway
          image: {{ quote $image }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --config=/etc/briskgate/config.yaml
            - --host=0.0.0.0
            - --port=8000
            - --grace-seconds={{ .Values.drain.graceSeconds }}
            - --log-format={{ .Values.config.log_format | default "json" }}
            {{- if .Values.secrets.keys }}
            - --api-key-file=/etc/briskgate-keys/api-keys
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          env:
            - {name: HOME, value: /tmp}
            {{- if .Values.redis.bundled }}
            - {name: BRISKGATE_REDIS_URL, value: "redis://{{ $name }}-redis:6379"}
            - {name: BRISKGATE_CACHE_REDIS_URL, value: "redis://{{ $name }}-cache:6379"}
            {{- end }}
            {{- with .Values.extraEnv }}{{ toYaml . | nindent 12 }}{{ end }}
          envFrom:
            - secretRef: {name: {{ $name }}-values}
            {{- with .Values.secrets.existing }}
            - secretRef: {name: {{ quote . }}}
            {{- end }}
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div .Values.startupSeconds 2 | max 1 }}
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2 # a worker is usually replaced sooner
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ quote .Values.drain.delaySeconds }}]
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext: {{- include "briskgate.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/briskgate, readOnly: true}
            - {name: models, mountPath: /models}
            - {name: data, mountPath: /data} # for usage, while Redis is down
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.secrets.keys }}
            - {name: keys, mountPath: /etc/briskgate-keys, readOnly: true}
            {{- end }}
            {{- if include "briskgate.scrapesWithKey" . }}
            - {name: prometheus, mountPath: /etc/briskgate-prometheus, readOnly: true}
            {{- end }}
      volumes:
        {{- if include "briskgate.scrapesWithKey" . }}
        - name: prometheus
          secret: {secretName: {{ $name }}-prometheus}
        {{- end }}
        {{- with .Values.secrets.keys }}
        - name: keys
          secret: {secretName: {{ quote . }}}
        {{- end }}
        - name: config
          configMap: {name: {{ $name }}}
        - name: models
          {{- if or .Values.modelCache.existingClaim .Values.modelCache.create }}
          persistentVolumeClaim:
            claimName: {{ .Values.modelCache.existingClaim | default (printf "%s-models" $name) | quote }}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: data
          emptyDir: {}
        - name: tmp
          emptyDir: {}
