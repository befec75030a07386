{{/* It always holds "briskgate", by which the rules and the dashboard find the scrape job. */}}
{{- define "briskgate.name" -}}
{{- $short := .Release.Name | trunc 36 | trimSuffix "-" -}}
{{- if contains "briskgate" $short }}{{ $short }}{{ else }}{{ $short }}-briskgate{{ end -}}
{{- end }}

{{/* Takes the root and a component's name, as a list. */}}
{{- define "briskgate.selector" -}}
app.kubernetes.io/name: briskgate
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "briskgate.gateway" -}}
{{ include "briskgate.selector" (list . "gateway") }}
{{- end }}

{{- define "briskgate.unprivileged" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
runAsNonRoot: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Not empty if the gateway seems to have keys. */}}
{{- define "briskgate.hasKeys" -}}
{{- $variables := keys .Values.secrets.values }}
{{- range .Values.extraEnv }}{{ $variables = append $variables .name }}{{ end }}
{{- $named := concat $variables (keys .Values.config) | join " " }}
{{- if or .Values.secrets.existing .Values.secrets.keys (regexMatch "(?i)(api|admin)[_-]key" $named) }}yes{{ end }}
{{- end }}

{{/* Not empty if Prometheus gets an admin key of its own, which would close an open gateway. */}}
{{- define "briskgate.scrapesWithKey" -}}
{{- if and .Values.monitoring.serviceMonitor .Values.monitoring.adminKey }}{{ include "briskgate.hasKeys" . }}{{ end }}
{{- end }}
