# Put any BRISKGATE_* setting in a file named .env beside this one. See docs/deployment.md.
name: briskgate

x-service: &service
  restart: unless-stopped
  logging:
    driver: json-file
    options: {max-size: 20m, max-file: "5"}

x-redis: &redis
  <<: *service
  image: redis:7.4.7-alpine
  healthcheck:
    test: [CMD-SHELL, "redis-cli -p 6379 ping | grep -q PONG"] # it exits with 0 even while loading
    interval: 2s
    start_period: 2m

services:
  gateway:
    <<: *service
    build:
      context: .
      dockerfile: deploy/Dockerfile
    env_file:
      - path: .env
        required: false
    environment:
      BRISKGATE_HOST: 0.0.0.0
      BRISKGATE_PORT: "8000" # in .env, this name moves only the published port
      BRISKGATE_REDIS_URL: ${BRISKGATE_REDIS_URL:-redis://redis:6379}
      BRISKGATE_CACHE_REDIS_URL: ${BRISKGATE_CACHE_REDIS_URL:-redis://cache:6379}
      # These are also taken from the shell.
      BRISKGATE_MODEL:
      BRISKGATE_API_KEY:
      BRISKGATE_ADMIN_KEY:
      HF_TOKEN:
    ports: ["127.0.0.1:${BRISKGATE_PORT:-8000}:8000"]
    volumes: [models:/models, data:/data]
    depends_on:
      redis: {condition: service_healthy}
      cache: {condition: service_healthy}
    init: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    stop_grace_period: 35s # BRISKGATE_GRACE_SECONDS, and 10 s to stop the workers

  # Conversations: on disk before they are acknowledged, and never evicted.
  redis:
    <<: *redis
    command: redis-server --port 6379 --dir /data --appendonly yes --appendfsync always --maxmemory-policy noeviction
    volumes: [conversations:/data]

  # Cached replies and KV: in memory only, with room for both of their budgets.
  cache:
    <<: *redis
    command: redis-server --port 6379 --save "" --maxmemory 2gb --maxmemory-policy allkeys-lru

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    # Only an admin key gets the series of tenants and upstreams. Prometheus sends the first one,
    # less its tenant, and can read it only from a file.
    environment:
      BRISKGATE_ADMIN_KEY:
    entrypoint:
      - sh
      - -c
      - key=$${BRISKGATE_ADMIN_KEY%%,*}; printf %s "$${key#*:}" > "$$0" && exec prometheus "$$@"
      - /prometheus/admin-key
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=15d
      - --web.listen-address=0.0.0.0:9090
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    volumes: [./deploy/prometheus:/etc/prometheus:ro, prometheus:/prometheus]
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 5s
      start_period: 1m

  grafana:
    <<: *service
    image: grafana/grafana:12.3.1
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_ADMIN_PASSWORD:-admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/briskgate.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on:
      prometheus: {condition: service_healthy}
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 5s
      start_period: 2m

volumes:
  models:
  data:
  conversations:
  prometheus:
  grafana:
