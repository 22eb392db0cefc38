name: adbandit

services:
  adbandit:
    build: .
    # --open disables the serving key; the port is published on the host's loopback only.
    command: [serve, --demo, --open]
    environment:
      ADBANDIT_REDIS: redis://redis:6379
      ADBANDIT_WORKERS: ${ADBANDIT_WORKERS:-4}
      ADBANDIT_ADMIN_KEY:
      ADBANDIT_SERVING_KEY:
    ports:
      - 127.0.0.1:${ADBANDIT_PORT:-8000}:8000
    depends_on:
      redis: { condition: service_healthy }
    init: true
    cap_drop: [ALL]
    restart: unless-stopped

  redis:
    image: redis:8
    command: [redis-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
    volumes:
      - redis:/data
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      start_period: 5m # loading a large append-only file can take minutes
    restart: unless-stopped

  loadtest:
    build: .
    profiles: [loadtest]
    entrypoint:
      - sh
      - -c
      - ADBANDIT_ADMIN_KEY=$$(adbandit key) exec python -m loadtest http://adbandit:8000 "$$@"
      - loadtest
    environment:
      ADBANDIT_REDIS: redis://redis:6379
      ADBANDIT_ADMIN_KEY:
      ADBANDIT_SERVING_KEY:
    depends_on:
      adbandit: { condition: service_healthy }
    healthcheck: { disable: true }

volumes:
  redis:
