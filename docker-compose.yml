# A fleet on one machine. Copy deploy/env.example to .env first; docs/fleet.md has the rest.
name: autotune

x-image: &image
  image: tinygrad-autotune:cpu
  build: { context: ., dockerfile: deploy/Dockerfile, target: cpu }

x-client: &client
  pull_policy: build # or `up` would run the last release's image after an upgrade
  restart: unless-stopped
  init: true
  depends_on:
    redis: { condition: service_healthy }
  environment:
    AUTOTUNE_REDIS_URL: redis://worker:${WORKER_PASSWORD:-${REDIS_PASSWORD}}@redis:6379
    AUTOTUNE_LOG_FORMAT: json

services:
  redis:
    image: redis:8.10
    restart: unless-stopped
    user: redis
    command: [sh, /etc/autotune/start.sh]
    environment:
      REDIS_PASSWORD: ${REDIS_PASSWORD:?set REDIS_PASSWORD in .env}
      READER_PASSWORD: ${READER_PASSWORD:-${REDIS_PASSWORD}}
      PRODUCER_PASSWORD: ${PRODUCER_PASSWORD:-}
      WORKER_PASSWORD: ${WORKER_PASSWORD:-${REDIS_PASSWORD}}
      ADMIN_PASSWORD: ${ADMIN_PASSWORD:-}
    ports: ["${REDIS_BIND:-127.0.0.1}:6379:6379"]
    volumes: ["./deploy/redis:/etc/autotune:ro", "redis:/data"]
    healthcheck:
      test: [CMD-SHELL, 'REDISCLI_AUTH="$$REDIS_PASSWORD" redis-cli ping | grep -q PONG']
      interval: 5s
      retries: 24

  worker:
    <<: [*image, *client]
    command: [worker, --device=CPU, --metrics-port=9471, --metrics-host=0.0.0.0]

  worker-amd:
    <<: *client
    profiles: [amd]
    image: tinygrad-autotune:amd
    build:
      context: .
      dockerfile: deploy/Dockerfile
      target: amd-${AMD_COMPILER:-rocm}
      args: { ROCM_VERSION: "${ROCM_VERSION:-7.2.4}", LLVM_VERSION: "${LLVM_VERSION:-20}" }
    command: [worker, "--device=AMD:all", --metrics-port=9471, --metrics-host=0.0.0.0]
    devices: [/dev/kfd, /dev/dri]
    group_add: ["${RENDER_GID:-video}"]

  worker-nvidia:
    <<: *client
    profiles: [nvidia]
    image: tinygrad-autotune:nvidia
    build:
      context: .
      dockerfile: deploy/Dockerfile
      target: nvidia
      args: { NVRTC_VERSION: "${NVRTC_VERSION:-12.8}" }
    entrypoint: [sh, /opt/nvidia/on-all-cards.sh, "${NVIDIA_DEVICE:-auto}"]
    command: [worker, --metrics-port=9471, --metrics-host=0.0.0.0]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

  exporter:
    <<: [*image, *client]
    image: tinygrad-autotune:exporter # its own name, or two builds would race for one
    command: [exporter, --port=9470, --host=0.0.0.0]
    environment:
      AUTOTUNE_REDIS_URL: redis://reader:${READER_PASSWORD:-${REDIS_PASSWORD}}@redis:6379
      AUTOTUNE_LOG_FORMAT: json

  prometheus:
    image: prom/prometheus:v3.16.0
    restart: unless-stopped
    ports: ["${PROMETHEUS_BIND:-127.0.0.1}:9090:9090"] # it has no password
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]

  grafana:
    image: grafana/grafana:13.3.1
    restart: unless-stopped
    depends_on: [prometheus]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set GRAFANA_PASSWORD in .env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/autotune/dashboards/throughput.json
    ports: ["${WEB_BIND:-127.0.0.1}:3000:3000"]
    volumes:
      # One by one, since the image has other folders there that Grafana expects.
      - ./deploy/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./deploy/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/dashboards:/etc/autotune/dashboards:ro
      - grafana:/var/lib/grafana

volumes:
  redis:
  prometheus:
  grafana:
