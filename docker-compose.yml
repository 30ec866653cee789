# docs/deploying.md has the steps. Any variable of docs/configuration.md can be added below.

x-sotto: &sotto
  build: .
  init: true
  environment:
    SECRET_KEY: ${SECRET_KEY:?Set SECRET_KEY in .env}
    SOTTO_API_KEY: ${SOTTO_API_KEY:?Set SOTTO_API_KEY in .env}
    SOTTO_ADMIN_PASSWORD: ${SOTTO_ADMIN_PASSWORD:?Set SOTTO_ADMIN_PASSWORD in .env}
    PGPASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in .env}
    DATABASE_URL: postgresql://sotto@postgres:5432/sotto
    REDIS_URL: redis://redis:6379/0
    # A proxy on the host arrives from Docker's own network.
    SOTTO_TRUSTED_PROXIES: ${SOTTO_TRUSTED_PROXIES:-127.0.0.1,10.0.0.0/8,172.16.0.0/12,192.168.0.0/16}
    ALLOWED_HOSTS: web,${ALLOWED_HOSTS:-}  # Other containers call http://web:8088.
    SECRET_KEY_FALLBACKS: ${SECRET_KEY_FALLBACKS:-}
    UPSTREAM_BASE_URL: ${UPSTREAM_BASE_URL:-}
    UPSTREAM_API_KEY: ${UPSTREAM_API_KEY:-}
    UPSTREAM_PROVIDER: ${UPSTREAM_PROVIDER:-}
    SOTTO_ALLOWED_NETWORKS: ${SOTTO_ALLOWED_NETWORKS:-}
    SOTTO_EMBEDDING_MODEL: ${SOTTO_EMBEDDING_MODEL:-}
    SOTTO_MULTILINGUAL_MODEL: ${SOTTO_MULTILINGUAL_MODEL:-}
    SOTTO_RETENTION_DAYS: ${SOTTO_RETENTION_DAYS:-}
    SOTTO_ALERT_WEBHOOK_URL: ${SOTTO_ALERT_WEBHOOK_URL:-}
    SOTTO_PUBLIC_URL: ${SOTTO_PUBLIC_URL:-}
    OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-}
    OTEL_EXPORTER_OTLP_HEADERS: ${OTEL_EXPORTER_OTLP_HEADERS:-}
    STIGMEM_URL: ${STIGMEM_URL:-}
    STIGMEM_API_KEY: ${STIGMEM_API_KEY:-}
    STIGMEM_SOURCE_ENTITY: ${STIGMEM_SOURCE_ENTITY:-}
  volumes:
    - sotto:/data

x-after-migrating: &after-migrating
  migrate:
    condition: service_completed_successfully
  redis:
    condition: service_healthy

services:
  migrate:
    <<: *sotto
    command: [sotto, migrate, --no-input]
    depends_on:
      postgres:
        condition: service_healthy

  web:
    <<: *sotto
    command: [sotto, serve, --workers, "2", --no-worker]
    depends_on: *after-migrating
    restart: unless-stopped
    stop_grace_period: 10m  # for the requests that are under way
    ports:
      - 127.0.0.1:8088:8088
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8088/ready')"]
      interval: 10s
      timeout: 5s
      start_period: 60s

  worker:
    <<: *sotto
    command: [sotto, worker]
    depends_on: *after-migrating
    restart: unless-stopped
    stop_grace_period: 20s
    healthcheck:
      test: [CMD, sotto, worker, --check]
      interval: 60s
      timeout: 30s
      start_period: 60s

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: sotto
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD in .env}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, since the server that first creates the database listens only on a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, sotto]
      interval: 5s
      start_period: 60s

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, ""]  # It holds nothing that must outlive it.
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s

volumes:
  sotto:
  postgres:
