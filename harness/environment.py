"""Keeps tests and benchmarks away from the user's servers, and stops libraries calling home."""

import tempfile

QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
}
_home = tempfile.TemporaryDirectory(prefix="prefect-", ignore_cleanup_errors=True)


def isolate(environment):
    for name in list(environment):
        if name == "CI" or name.startswith(("MLFLOW_", "PREFECT_", "PROMOTION_", "AWS_")):
            del environment[name]
    environment.update(QUIET, PREFECT_HOME=_home.name)
