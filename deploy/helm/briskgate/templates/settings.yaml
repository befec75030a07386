{{- $config := .Values.config }}
{{- if int .Values.gpu.count }}
{{- /* So that a missing GPU stops the start. */}}
{{- $config = merge (deepCopy $config) (dict "device" "cuda") }}
{{- end }}
{{- $config = merge (deepCopy $config) (dict "version" 1) }}
{{- if include "briskgate.scrapesWithKey" . }}
{{- $own := $config.admin_key_file | default list }}
{{- $files := ternary (list $own) $own (kindIs "string" $own) }}
{{- $_ := set $config "admin_key_file" (append $files "/etc/briskgate-prometheus/admin-keys") }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "briskgate.name" . }}
  labels: {{- include "briskgate.gateway" . | nindent 4 }}
data:
  config.yaml: | {{- toYaml $config | nindent 4 }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "briskgate.name" . }}-values
  labels: {{- include "briskgate.gateway" . | nindent 4 }}
{{- with .Values.secrets.values }}
data:
  {{- range $variable, $value := . }}
  {{ $variable }}: {{ toString $value | b64enc | quote }}
  {{- end }}
{{- end }}
