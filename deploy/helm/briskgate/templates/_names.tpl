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
