{{- if .Values.redis.bundled }}
{{- $megabytes := int .Values.redis.cacheMegabytes }}
{{- range $role := list "redis" "cache" }}
{{- $name := printf "%s-%s" (include "briskgate.name" $) $role }}
{{- $selector := include "briskgate.selector" (list $ $role) }}
{{- $isDurable := eq $role "redis" }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $selector | nindent 4 }}
spec:
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: redis, port: 6379}
---
# It has no password, so only the gateways may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- $selector | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- $selector | nindent 6 }}
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "briskgate.gateway" $ | nindent 14 }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- $selector | nindent 4 }}
spec:
  serviceName: {{ $name }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsUser: 999, runAsGroup: 1000, fsGroup: 1000}
      imagePullSecrets: {{ toJson $.Values.image.pullSecrets }}
      containers:
        - name: redis
          image: {{ $.Values.redis.image }}
          securityContext: {{- include "briskgate.unprivileged" $ | nindent 12 }}
          readinessProbe:
            exec:
              command: [sh, -c, redis-cli ping | grep -q PONG]
            periodSeconds: 2
          {{- if $isDurable }}
          args: [redis-server, --dir, /data, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          volumeMounts:
            - {name: data, mountPath: /data}
          {{- else }}
          args: [redis-server, --save, "", --maxmemory, {{ $megabytes }}mb, --maxmemory-policy, allkeys-lru]
          resources:
            requests: {cpu: 250m, memory: {{ div (mul $megabytes 5) 4 }}Mi}
          {{- end }}
  {{- if $isDurable }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $.Values.redis.storageClass }}
        storageClassName: {{ . }}
        {{- end }}
        resources:
          requests: {storage: {{ $.Values.redis.storage }}}
  {{- end }}
{{- end }}
{{- end }}
