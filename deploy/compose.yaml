# Three replicas behind nginx, on PostgreSQL and your bucket. docs/scaling.md has the steps.
name: epaup

x-transmitter: &transmitter
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  environment:
    EPAUP_CATALOG: postgresql://epaup@postgres/epaup
    PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password for the catalog}
    EPAUP_BLOBS: ${EPAUP_BLOBS:?give s3://BUCKET/PREFIX}
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_SESSION_TOKEN:
    AWS_REGION:
  depends_on:
    postgres:
      condition: service_healthy

x-replica: &replica
  <<: *transmitter
  command: [epaup-tx, serve, --replica, --listen, "0.0.0.0:7443"]
  restart: unless-stopped

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: epaup
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the catalog}
    volumes:
      - catalog:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=epaup]
      interval: 2s
      retries: 30
    restart: unless-stopped

  # The only container that has the keys: docker compose run --rm admin invite
  admin:
    <<: *transmitter
    profiles: [admin]
    entrypoint: [epaup-tx]
    volumes:
      - keys:/var/lib/epaup

  transmitter-1: *replica
  transmitter-2: *replica
  transmitter-3: *replica

  balancer:
    image: nginx:1.28
    configs:
      - source: nginx
        target: /etc/nginx/nginx.conf
    volumes:
      - ./nginx/balancer.conf:/etc/nginx/balancer.conf:ro
    ports:
      - "${EPAUP_PUBLISH_ON:-127.0.0.1}:7443:7443"
    # nginx looks the names up as it starts, so it restarts when a replica is replaced.
    depends_on:
      transmitter-1: &followed {condition: service_started, restart: true}
      transmitter-2: *followed
      transmitter-3: *followed
    restart: unless-stopped

configs:
  nginx:
    content: |
      worker_rlimit_nofile 65536;
      events { worker_connections 32768; }
      stream { include /etc/nginx/balancer.conf; }

volumes:
  catalog:
  keys:
