"""Which addresses can name a registry, and how MLflow needs them spelled."""

import re
from pathlib import Path
from urllib.parse import quote

from promotion.errors import InputError, without_secrets

SQLITE = "sqlite:///"
DATABASES = ("postgresql", "mysql", "mssql")
UNSUPPORTED = {
    r"databricks|https://[^/]*[./](azure)?databricks\.(com|net)(?![\w.-])": (
        "Databricks is not supported, since neither of its registries has both aliases and stages"
    ),
    r"arn:aws[\w-]*:sagemaker:": "SageMaker's managed MLflow is not supported",
    r"azureml:": "Azure ML's registry is not supported",
}
# The libraries would take the rest of such a password for the host, and print it.
BROKEN_PASSWORD = r"https?://[^/?#@]*:[^@]*[/?#].*@|(?!http)[\w+]+://[^/:]*:[^@]*@[^?]*@"


def sqlite_uri(file: Path) -> str:
    """SQLAlchemy decodes the path, and ends it at a question mark."""
    return SQLITE + re.sub(r"[%?#]", lambda found: quote(found[0]), str(file))


def registry_address(uri: str, base: Path) -> str:
    """The URI to give MLflow. A relative SQLite file lies in `base`."""
    if uri.startswith(SQLITE):
        path = uri.removeprefix(SQLITE)
        return uri if Path(path).is_absolute() else f"{sqlite_uri(base)}/{path}"
    # The bare scheme means psycopg 3 to SQLAlchemy, and the `postgres` extra installs psycopg 2.
    uri = re.sub(r"^postgres(ql)?://", "postgresql+psycopg2://", uri)
    shown = f'the tracking URI "{without_secrets(uri)}"'
    choices = 'an MLflow server ("https://…") or a database ("sqlite:///mlflow.db")'
    for pattern, problem in UNSUPPORTED.items():
        if re.match(pattern, uri):
            raise InputError(f"cannot use {shown}: {problem}; use {choices}")
    if not re.match(rf"https?://|({'|'.join(DATABASES)})(\+\w+)?://", uri):
        raise InputError(f"{shown} is neither {choices.replace(' or ', ' nor ')}")
    if re.match(BROKEN_PASSWORD, uri):
        raise InputError(
            f'{shown} is ambiguous; percent-encode its password, with %40 for "@" and %2F for "/"'
        )
    return uri
