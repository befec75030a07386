{{- if and .Values.modelCache.create (not .Values.modelCache.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "briskgate.name" . }}-models
  labels: {{- include "briskgate.gateway" . | nindent 4 }}
spec:
  accessModes: [{{ .Values.modelCache.accessMode }}]
  {{- with .Values.modelCache.storageClass }}
  storageClassName: {{ . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.modelCache.size }}}
{{- end }}
