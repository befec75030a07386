{{- $name := include "briskgate.name" . }}
{{- $labels := merge (include "briskgate.gateway" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "briskgate.gateway" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.monitoring.interval }}
      {{- if include "briskgate.scrapesWithKey" . }}
      authorization:
        credentials: {name: {{ $name }}-prometheus, key: key}
      {{- end }}
{{- end }}
{{- if include "briskgate.scrapesWithKey" . }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (printf "%s-prometheus" $name) }}
{{- $key := dig "data" "key" "" $earlier | b64dec | default (randAlphaNum 40) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-prometheus
  labels: {{- include "briskgate.gateway" . | nindent 4 }}
data:
  key: {{ b64enc $key }}
  admin-keys: {{ printf "prometheus:%s\n" $key | b64enc }}
{{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "files/rules.yml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels: {{- merge (dict "grafana_dashboard" "1") $labels | toYaml | nindent 4 }}
data:
  briskgate.json: {{ .Files.Get "files/dashboard.json" | replace "briskgate-prometheus" .Values.monitoring.datasourceUid | toJson }}
{{- end }}
