# One image for MLflow, Prefect's server and worker, and the gateway. Build from the repository root.
FROM python:3.14-slim

RUN pip install --no-cache-dir uv
WORKDIR /source
COPY constraints.txt ./
RUN uv pip install --system --no-cache --compile-bytecode -c constraints.txt --torch-backend cpu torch
COPY pyproject.toml README.md ./
COPY flows flows
COPY promotion promotion
# XGBoost loads NCCL's 300 MB only to train on several GPUs.
RUN printf '%s\n' nvidia-nccl-cu12 nvidia-nccl-cu13 \
    | uv pip install --system --no-cache --compile-bytecode -c constraints.txt --excludes - ".[dask,postgres]" \
    && useradd --create-home promotion

USER promotion
WORKDIR /home/promotion
ENV MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    DO_NOT_TRACK=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false
CMD ["promotion", "--help"]
