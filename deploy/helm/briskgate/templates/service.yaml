apiVersion: v1
kind: Service
metadata:
  name: {{ include "briskgate.name" . }}
  labels: {{- include "briskgate.gateway" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "briskgate.gateway" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
