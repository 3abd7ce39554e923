"""Listing, fetching and writing objects in S3. Credentials come from boto3's usual places."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError

from promotion.errors import InputError, PromotionError, first_line

THREADS = 16
# Passing faults are retried, and an outage fails within a minute.
PATIENCE = Config(
    connect_timeout=5,
    read_timeout=8,
    retries={"mode": "standard", "total_max_attempts": 5},
    max_pool_connections=THREADS,
)
OUR_MISTAKES = (
    "NoSuchBucket",
    "AccessDenied",
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "403",
)
ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "MLFLOW_S3_ENDPOINT_URL")


def endpoint() -> str | None:
    """The address of the S3 server, unless it is AWS's own."""
    return next(filter(None, map(os.environ.get, ENDPOINTS)), None)


@dataclass(frozen=True)
class Bucket:
    """An S3 bucket, with a boto3 client. Its errors begin with `what`, the data that is wanted."""

    client: Any
    name: str
    what: str

    @classmethod
    def open(cls, name: str, what: str) -> Self:
        client = boto3.Session().client("s3", endpoint_url=endpoint(), config=PATIENCE)
        return cls(client, name, what)

    def sizes(self, prefix: str) -> dict[str, int]:
        with self._explaining():
            pages = self.client.get_paginator("list_objects_v2")
            found = pages.paginate(Bucket=self.name, Prefix=prefix).search("Contents")
            return {item["Key"]: item["Size"] for item in found if item}

    def has_any(self, prefix: str) -> bool:
        """Whether any key has this prefix; False also where our credentials may not look."""
        with self._explaining(), suppress(ClientError):
            found = self.client.list_objects_v2(Bucket=self.name, Prefix=prefix, MaxKeys=1)
            return bool(found.get("Contents"))
        return False

    def fetch(self, targets: Mapping[Path, str]) -> None:
        """Fill each path with the object that has its key."""
        for path in targets:
            path.parent.mkdir(exist_ok=True)
        download = partial(self.client.download_file, self.name)
        with self._explaining(), ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(download, targets.values(), map(str, targets)))

    def put(self, path: Path, key: str) -> None:
        with self._explaining():
            self.client.upload_file(str(path), self.name, key)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError) as error:
            code = error.response["Error"].get("Code") if isinstance(error, ClientError) else None
            ours = code in OUR_MISTAKES or isinstance(
                error, NoCredentialsError | ParamValidationError
            )
            message = f"{self.what} from {self.client.meta.endpoint_url}: {first_line(error)}"
            raise (InputError if ours else PromotionError)(message) from None
