"""Which files are read, on disk and in S3, and the limits on them."""

import json
import os
import resource
import subprocess

import numpy as np
import pandas as pd
import pytest

from harness.project import COMMAND, customers
from harness.servers import stack_of
from infra.stack import tool
from promotion.data.dataset import load_dataset
from promotion.data.sources import find_sources, source_of
from promotion.errors import InputError, PromotionError


@pytest.fixture(scope="module")
def s3():
    if not tool("weed") and not os.environ.get("REQUIRE_SERVERS"):
        pytest.skip("the S3 server is not installed")
    with stack_of("s3") as stack:
        yield stack


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path, monkeypatch):
    """A function that writes files, and gives the address of the folder that holds them."""
    if request.param == "disk":

        def write(files):
            for name, content in files.items():
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(content)
            return f"{tmp_path}/"

        return write
    stack = request.getfixturevalue("s3")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, stack.environment[name])
    monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", stack.environment["AWS_ENDPOINT_URL"])

    def upload(files):
        for name, content in files.items():
            stack.s3().put_object(Bucket="data", Key=f"{tmp_path.name}/{name}", Body=content)
        return f"s3://data/{tmp_path.name}/"

    return upload


def rows(*values):
    return "a,b\n" + "".join(f"{value},x\n" for value in values)


def read(address, tmp_path):
    return source_of((address,), tmp_path, "data.train").table().cells.to_pydict()


SPARK = {
    "t/k=1/part-0.csv": rows(1),
    "t/k=2/part-0.csv": rows(2),
    "t/_SUCCESS": "done",
    "t/_temporary/0/k=1/part-0.csv": rows(8),
    "t/.staging/part-0.csv": rows(9),
    "t-old/k=3/part-0.csv": rows(7),
}


@pytest.mark.parametrize("pattern", ["t", "t/", "t/*/*.csv", "t/**/*.csv", "t/k=*/part-?.csv"])
@pytest.mark.slow
def test_leftovers_are_skipped_and_partitions_become_columns(place, tmp_path, pattern):
    assert read(place(SPARK) + pattern, tmp_path) == {"a": ["1", "2"], "b": ["x", "x"], "k": [1, 2]}


def test_a_hidden_folder_is_read_when_it_is_named(place, tmp_path):
    assert read(place(SPARK) + "t/_temporary", tmp_path)["a"] == ["8"]


def test_a_star_stays_in_its_folder(place, tmp_path, monkeypatch):
    from promotion.data.s3 import Bucket

    fetched, fetch = [], Bucket.fetch
    monkeypatch.setattr(Bucket, "fetch", lambda self, to: fetched.extend(to) or fetch(self, to))
    assert read(place({"1.csv": rows(1), "old/2.csv": rows(2)}) + "*.csv", tmp_path)["a"] == ["1"]
    assert len(fetched) <= 1


@pytest.mark.parametrize("log", ["_delta_log/0.json", ".hoodie/commit", "metadata/snap-1.avro"])
@pytest.mark.parametrize("pattern", ["", "t", "t/k=1", "t/*/*.csv", "t/k=1/part-0.csv"])
def test_a_table_with_a_log_is_never_read_as_plain_files(place, tmp_path, log, pattern):
    address = place({"t/k=1/part-0.csv": rows(1), f"t/{log}": "{}"})
    with pytest.raises(InputError, match=r"table, whose files also hold deleted|cannot read .*t: "):
        read(address + pattern, tmp_path)


@pytest.mark.parametrize("side", ["rank.query", "rank.txt.group"])
@pytest.mark.parametrize("pattern", ["rank.txt", "*.txt", ""])
def test_side_files_come_along(place, tmp_path, side, pattern):
    address = place({"rank.txt": "1 1:2\n0 1:3\n1 1:4\n", side: "2\n1\n"})
    assert np.diff(read(address + pattern, tmp_path)["qid"]).tolist() == [0, 1]


def test_odd_keys_are_read_and_a_folder_marker_is_not(monkeypatch, tmp_path):
    """The test's S3 server stores keys as paths, so it cannot hold these. The listing is given."""
    from promotion.data.s3 import Bucket

    objects = {"h": "", "h//1.csv": rows(1), "h/a//2.csv": rows(2), "h/a_$folder$": ""}

    def fetch(_, targets):
        for path, key in targets.items():
            path.parent.mkdir()
            path.write_text(objects[key])

    monkeypatch.setattr(Bucket, "sizes", lambda *_: {k: len(v) for k, v in objects.items()})
    monkeypatch.setattr(Bucket, "has_any", lambda *_: False)
    monkeypatch.setattr(Bucket, "fetch", fetch)
    assert read("s3://data/h", tmp_path)["a"] == ["1", "2"]


def test_a_column_that_only_later_files_have_is_fine_once_ignored(project):
    project.setup(data={"train": "m*.csv"}).write("m1.csv", customers(300, 2))
    project.write("m2.csv", customers(300, 3).assign(note="x"))
    project.write("recent.csv", customers(300, 1).assign(newer="x"))
    with pytest.raises(InputError, match=r'm1\.csv has no column "note", and other files'):
        _ = project.dataset
    dataset = project.configure(data={"train": "m*.csv", "ignore": ["note", "newer"]}).dataset
    assert len(dataset.history_labels) == 600
    with pytest.raises(InputError, match=r'no column "citty" .did you mean "city"'):
        _ = project.configure(data={"ignore": ["citty"]}).dataset


@pytest.mark.parametrize("more", ["1,2,Oslo,no\n", "1,2"])
def test_a_file_that_grows_after_it_was_hashed_is_noticed(project, more):
    sources, path = find_sources(project.setup(rows=300).config), project.folder / "recent.csv"
    path.touch()
    assert len(load_dataset(project.config, sources).sample) == 300
    path.write_text(path.read_text() + more)
    with pytest.raises(PromotionError, match=r"recent\.csv changed while it was being read"):
        load_dataset(project.config, sources)


def test_windows_text_is_decoded_however_late_its_first_accent_comes(tmp_path):
    (tmp_path / "f.csv").write_bytes((rows(*range(200_000)) + "1,Besançon\n").encode("cp1252"))
    assert read("f.csv", tmp_path)["b"][-1] == "Besançon"


@pytest.mark.parametrize("form", ["csv", "json", "parquet"])
@pytest.mark.slow
def test_fifty_thousand_columns_are_refused_within_two_gigabytes(tmp_path, form):
    frame = pd.DataFrame(np.ones((3, 50_000), dtype=int)).add_prefix("c")
    if form == "json":
        (tmp_path / "wide").write_text(json.dumps(dict.fromkeys(frame, 1)) + "\n")
    else:
        getattr(frame, f"to_{form}")(tmp_path / "wide", index=False)
    done = subprocess.run(
        [COMMAND, "init", "wide", "--label=c0"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30)),
    )
    assert (done.returncode, "limit of 10,000 columns" in done.stderr) == (2, True), done.stderr
