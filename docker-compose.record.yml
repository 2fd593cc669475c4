# Records the answers in PostgreSQL, for live accuracy:
# POSTGRES_PASSWORD=... docker compose -f docker-compose.yml -f docker-compose.record.yml up
services:
  seqserve:
    depends_on:
      postgres: { condition: service_healthy }
    environment:
      SEQSERVE_RECORD: postgresql://seqserve@postgres/seqserve
      SEQSERVE_RECORD_INPUTS: ${SEQSERVE_RECORD_INPUTS:-}
      SEQSERVE_RECORD_DAYS: ${SEQSERVE_RECORD_DAYS:-}
      PGPASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD to a password for the record}
    volumes: ["unwritten:/home/seqserve"] # answers wait there if it stops while PostgreSQL is away

  postgres:
    image: postgres:17.6
    user: postgres
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    environment:
      POSTGRES_USER: seqserve
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?Set POSTGRES_PASSWORD to a password for the record}
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=seqserve]
      interval: 2s
      retries: 30
    ports: ["127.0.0.1:5432:5432"] # for `evaluate --recorded` and `promote`
    volumes: ["record:/var/lib/postgresql/data"]
    restart: unless-stopped

volumes:
  record:
  unwritten:
