# No image is published. Build deploy/Dockerfile, and push it where the cluster can pull it.
image:
  repository: briskgate
  tag: "" # by default the chart's appVersion, with -cuda added if gpu.count is set
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 2

# Briskgate's config file. The chart sets host, port, folders and grace_seconds itself.
config:
  models:
    - model: HuggingFaceTB/SmolLM2-135M-Instruct
  max_batch: 16 # beyond this, requests queue, which is what autoscaling sees

# Variables such as BRISKGATE_API_KEY, BRISKGATE_ADMIN_KEY, BRISKGATE_REDIS_URL and HF_TOKEN.
secrets:
  existing: "" # the name of a Secret that holds them
  values: {} # or the variables themselves, which then also stand in Helm's record of the release
  keys: "" # the name of a Secret whose api-keys is a key file. A change to it needs no restart

extraEnv: [] # as in a container's env

redis:
  # Two single Redis servers, for conversations and for caches. For your own, turn this off, and
  # put BRISKGATE_REDIS_URL and BRISKGATE_CACHE_REDIS_URL in the secrets.
  bundled: true
  image: redis:7.4.7-alpine
  storage: 8Gi
  storageClass: ""
  cacheMegabytes: 2048

# Threads follow the CPU limit, so keep it whole and equal to the request.
resources:
  requests: {cpu: "2", memory: 3Gi}
  limits: {cpu: "2", memory: 3Gi}

gpu:
  count: 0
  resource: nvidia.com/gpu
  runtimeClassName: ""

# Downloads, packed weights and compiled kernels. With no claim, each pod makes its own.
modelCache:
  pull: false # runs `briskgate pull` before each pod's gateway, so that lazy models are packed too
  existingClaim: ""
  create: false
  size: 20Gi
  storageClass: ""
  accessMode: ReadWriteMany

startupSeconds: 1800 # the longest that downloading and loading may take

drain:
  delaySeconds: 5 # for load balancers to notice, before the pod stops listening
  graceSeconds: 60 # for replies under way

# With no spare GPU for a new pod, use maxSurge: 0 and maxUnavailable: 1.
rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}

disruptionBudget:
  enabled: true
  maxUnavailable: 10%

service:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  enabled: false
  className: nginx
  host: ""
  tlsSecret: ""
  paths: [/v1] # / would also expose the part of /metrics that takes no key
  annotations: # for SSE; other controllers need their own forms of these
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "600"
    nginx.ingress.kubernetes.io/proxy-body-size: 4m

monitoring: # these need the Prometheus Operator, or for the dashboard Grafana's sidecar
  serviceMonitor: false
  adminKey: true # if there are keys or secrets.existing, make one for the series of tenants and upstreams
  rules: false
  dashboard: false
  interval: 15s
  labels: {} # whatever your Prometheus selects on, such as release: kube-prometheus-stack
  datasourceUid: prometheus

autoscaling: # needs KEDA, and the ServiceMonitor
  enabled: false
  prometheusUrl: ""
  minReplicas: 2
  maxReplicas: 20
  waitingPerReplica: 2
  runningPerReplica: 12

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
