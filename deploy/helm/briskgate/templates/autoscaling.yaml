{{- if .Values.autoscaling.enabled }}
{{- $name := include "briskgate.name" . }}
{{- $url := required "autoscaling.prometheusUrl is needed." .Values.autoscaling.prometheusUrl }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $name }}
  labels: {{- include "briskgate.gateway" . | nindent 4 }}
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ max 1 .Values.autoscaling.minReplicas }} # with none, there is no queue to see
  maxReplicaCount: {{ .Values.autoscaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp: # a queue lasts while new replicas load, and must not be answered again and again
          policies: [{type: Percent, value: 100, periodSeconds: 120}]
  # The queue adds replicas. The running count keeps them once it has drained.
  triggers:
    {{- range $state := list "waiting" "running" }}
    - type: prometheus
      name: {{ $state }}
      metadata:
        serverAddress: {{ quote $url }}
        query: sum(avg_over_time(briskgate_num_requests_{{ $state }}{namespace="{{ $.Release.Namespace }}", job="{{ $name }}"}[1m]))
        threshold: {{ get $.Values.autoscaling (printf "%sPerReplica" $state) | quote }}
        ignoreNullValues: "false" # missing metrics are an error, not an empty queue
    {{- end }}
{{- end }}
