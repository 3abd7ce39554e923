"""A Delta table, on disk or in S3, as a part of a source."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from promotion.data.files import DELTA_LOG, S3
from promotion.data.formats import plain
from promotion.data.tables import Table
from promotion.errors import InputError, first_line

# With one reader, the rows come in the same order each time.
IN_ORDER = {"datafusion.execution.target_partitions": "1"}


def is_delta(address: str, base: Path, key: str) -> bool:
    if not address.startswith(S3):
        return (base / Path(address).expanduser() / DELTA_LOG).is_dir()
    from promotion.data.s3 import Bucket  # slow to import

    name, _, folder = address.removeprefix(S3).partition("/")
    log = f"{folder.rstrip('/')}/{DELTA_LOG}/".lstrip("/")
    return Bucket.open(name, f"{key}: cannot read {address}").has_any(log)


class Delta:
    """The version of a Delta table that was the latest when it was opened."""

    salt = ""

    def __init__(self, address: str, base: Path, key: str) -> None:
        try:
            from deltalake import DeltaTable
        except ImportError:
            raise InputError(
                f"{key}: {address} is a Delta table, which needs the package's `delta` extra"
            ) from None
        self._address, remote = address, address.startswith(S3)
        place = address if remote else str(base / Path(address).expanduser())
        with self._explaining():
            self._table = DeltaTable(place, storage_options=_s3_options() if remote else None)
        version = self._table.version()
        self.name = f"{address}, version {version}"
        self.digest = hashlib.sha256(f"{self._table.metadata().id} {version}".encode()).hexdigest()

    def tables(self, like: Table | None) -> Iterator[Table]:
        with self._explaining():
            for batch in pa.RecordBatchReader.from_stream(
                self._table.scan(session_config=IN_ORDER)
            ):
                cells = pa.table([*map(plain, batch.columns)], batch.schema.names)
                yield Table(self._address, cells)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        from deltalake.exceptions import DeltaError

        try:
            yield
        except (DeltaError, OSError, pa.ArrowException) as error:
            raise InputError(f"cannot read {self._address}: {first_line(error)}") from None


def _s3_options() -> dict[str, str]:
    """The server and the credentials that boto3 would use, so that all of S3 is reached alike."""
    import boto3

    from promotion.data.s3 import endpoint

    session, server = boto3.Session(), endpoint()
    keys = session.get_credentials().get_frozen_credentials()
    options = {
        "aws_access_key_id": keys.access_key,
        "aws_secret_access_key": keys.secret_key,
        "aws_session_token": keys.token,
        "aws_region": session.region_name or "us-east-1",
        "aws_endpoint_url": server,
        "allow_http": server and "true",
    }
    return {name: value for name, value in options.items() if value}
