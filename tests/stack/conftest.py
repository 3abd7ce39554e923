import io

import pytest

from harness.project import Project, customers
from harness.servers import stack_of


@pytest.fixture(scope="session")
def stack():
    with stack_of() as stack:
        yield stack


@pytest.fixture
def project(stack, tmp_path, monkeypatch):
    """An empty folder, in a shell that is set up for the stack."""
    for name, value in stack.environment.items():
        monkeypatch.setenv(name, value)
    return Project(tmp_path)


@pytest.fixture(scope="session")
def on_s3(stack):
    """The config sections for a history in 11 objects, and traffic in one."""
    s3, history = stack.s3(), customers(4400, 0)
    for part in range(11):
        body = history[400 * part : 400 * part + 400].to_csv(index=False).encode()
        s3.put_object(Bucket="data", Key=f"history/part-{part}.csv", Body=body)
    s3.put_object(Bucket="data", Key="history/_SUCCESS", Body=b"")
    s3.put_object(Bucket="data", Key="history-old/part-0.csv", Body=b"not,this\none,either\n")
    s3.upload_fileobj(io.BytesIO(customers(2000, 1).to_parquet()), "data", "recent.parquet")
    return {"data": {"train": "s3://data/history"}, "online": {"traffic": "s3://data/rec*.parquet"}}
