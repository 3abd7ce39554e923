# The stack of `make up`, in containers. There are no default passwords: set POSTGRES_PASSWORD and
# S3_SECRET_KEY (letters and digits, as they go into URLs), and CONFIG_DIR, the folder of your configs.
name: promotion

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: promotion
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set S3_SECRET_KEY}

x-s3-client: &s3-client
  <<: *s3-keys
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1

x-python: &python
  build:
    context: ..
    dockerfile: infra/Dockerfile
  restart: unless-stopped

x-patience: &patience
  interval: 5s
  retries: 40

configs:
  databases:
    content: |
      CREATE DATABASE mlflow;
      CREATE DATABASE prefect;
      CREATE DATABASE events;

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: promotion
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    configs:
      - source: databases
        target: /docker-entrypoint-initdb.d/databases.sql
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *patience
      test: [CMD, pg_isready, --host=127.0.0.1, --username=promotion]

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only the S3 port asks for keys, so the other parts listen on the container's loopback.
    command: >-
      server -dir=/data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false
      -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0 -master.volumeSizeLimitMB=1024 -volume.max=0
    environment: *s3-keys
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]

  mlflow:
    <<: *python
    command: mlflow server --host=0.0.0.0 --port=5000 --workers=1 --artifacts-destination=s3://mlflow
    environment:
      <<: *s3-client
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://promotion:${POSTGRES_PASSWORD:?}@postgres/mlflow
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:5000,127.0.0.1:5000
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: { condition: service_healthy }
      s3: { condition: service_started }
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:5000/health').raise_for_status()"]

  prefect:
    <<: *python
    command: prefect server start --host=0.0.0.0 --port=4200
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://promotion:${POSTGRES_PASSWORD:?}@postgres/prefect
      PREFECT_SERVER_UI_API_URL: http://127.0.0.1:4200/api
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /home/promotion/ui
    ports: ["127.0.0.1:4200:4200"]
    depends_on:
      postgres: { condition: service_healthy }
    healthcheck:
      <<: *patience
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:4200/api/health').raise_for_status()"]

  worker:
    <<: *python
    command: prefect worker start --pool=promotion --type=process --install-policy=never
    environment:
      <<: *s3-client
      MLFLOW_TRACKING_URI: http://mlflow:5000
      PREFECT_API_URL: http://prefect:4200/api
      PROMOTION_EVENTS: postgresql+psycopg2://promotion:${POSTGRES_PASSWORD:?}@postgres/events
    volumes: ["${CONFIG_DIR:?set CONFIG_DIR}:/config:ro"]
    depends_on:
      mlflow: { condition: service_healthy }
      prefect: { condition: service_healthy }

volumes:
  postgres:
  s3:
