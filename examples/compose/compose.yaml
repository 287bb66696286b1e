# Two hosts on one database, behind round robin. See ../README.md.
services:
  database:
    image: postgres:17
    environment:
      POSTGRES_USER: midturn
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:?choose a password}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=midturn]
      interval: 2s
      retries: 30
    restart: unless-stopped

  midturn:
    build:
      context: ../..
      dockerfile: examples/compose/Dockerfile
    deploy:
      replicas: 2
    init: true
    environment:
      MIDTURN_STORE: postgresql://midturn@database/midturn
      PGPASSWORD: ${DATABASE_PASSWORD}
      MIDTURN_TOKEN: ${MIDTURN_TOKEN:?choose a token}
      OPENAI_API_KEY: ${OPENAI_API_KEY:?give an API key}
    volumes:
      - ${REPOSITORY:?name the folder to work in}:/work
      - state:/home/midturn/state
    # Longer than drain_s in midturn.toml, so that runs can finish.
    stop_grace_period: 130s
    depends_on:
      database:
        condition: service_healthy
    restart: unless-stopped

  proxy:
    image: haproxy:2.6
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
    ports:
      - 127.0.0.1:8080:8080
    restart: unless-stopped

volumes:
  database:
  state:
