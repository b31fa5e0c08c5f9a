# docs/cluster.md explains this file. The passwords go into URLs: use letters and digits only.
name: attnflow

x-attnflow: &attnflow
  # With no image name, each service gets a tag of its own, and parallel builds cannot collide.
  build:
    context: ..
    dockerfile: docker/Dockerfile
  init: true
  environment:
    ATTNFLOW_WAIT: "600"
    ATTNFLOW_DB: postgresql://attnflow:${POSTGRES_PASSWORD:?set it in docker/.env}@postgres:5432/attnflow
    ATTNFLOW_BROKER: redis://:${REDIS_PASSWORD:?set it in docker/.env}@redis:6379/0
    HF_TOKEN: ${HF_TOKEN:-}
  volumes:
    - cache:/cache
  depends_on:
    redis: { condition: service_healthy }
    postgres: { condition: service_healthy }

x-worker-health: &worker-health
  interval: 30s
  timeout: 20s
  start_period: 60s

services:
  redis:
    image: redis:7-alpine
    user: redis
    restart: unless-stopped
    # Nothing in Redis needs keeping. The password stays out of the list of processes.
    command: [sh, -c, 'echo "requirepass $$REDISCLI_AUTH" | redis-server - --port 6379 --save ""']
    init: true
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in docker/.env}
    healthcheck:
      test: [CMD-SHELL, redis-cli -p 6379 ping | grep -q PONG]
      interval: 5s

  postgres:
    image: postgres:17
    restart: unless-stopped
    shm_size: 1g
    environment:
      POSTGRES_USER: attnflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in docker/.env}
    ports:
      - 127.0.0.1:${POSTGRES_PORT:-5432}:5432
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, attnflow]
      interval: 5s

  gpu:
    <<: *attnflow
    restart: unless-stopped
    stop_grace_period: 1m
    command: [worker, gpu, --name, gpu]
    healthcheck:
      <<: *worker-health
      test: [CMD-SHELL, "celery -A attnflow.workers inspect ping -t 10 -d gpu@$$(uname -n)"]

  cpu:
    <<: *attnflow
    restart: unless-stopped
    stop_grace_period: 1m
    command: [worker, cpu, --name, cpu]
    healthcheck:
      <<: *worker-health
      test: [CMD-SHELL, "celery -A attnflow.workers inspect ping -t 10 -d cpu@$$(uname -n)"]

  flower:
    <<: *attnflow
    restart: unless-stopped
    command: [monitor, --address, 0.0.0.0, --port, "5555", --allow-host, flower]
    environment:
      ATTNFLOW_DB: postgresql://attnflow:${POSTGRES_PASSWORD:?set it in docker/.env}@postgres:5432/attnflow
      ATTNFLOW_BROKER: redis://:${REDIS_PASSWORD:?set it in docker/.env}@redis:6379/0
      ATTNFLOW_FLOWER_LOGIN: attnflow:${FLOWER_PASSWORD:?set it in docker/.env}
    ports:
      - 127.0.0.1:${FLOWER_PORT:-5555}:5555
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:5555/healthcheck')"]
      interval: 15s

  # Runs only when asked: docker compose run --rm producer [any attnflow command]
  producer:
    <<: *attnflow
    profiles: [producer]
    command: [submit, /corpus/sentences.txt, --wait]
    volumes:
      - cache:/cache
      - ${CORPUS_DIR:-../examples}:/corpus:ro

volumes:
  cache:
  postgres:
