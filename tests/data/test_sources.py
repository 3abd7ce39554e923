"""What the rest of the code may ask of a source."""

from dataclasses import dataclass

import pandas as pd
import pyarrow as pa
import pytest

from harness.project import customers
from promotion.data.dataset import load_dataset
from promotion.data.sources import Sources, source_of
from promotion.data.tables import Table


@dataclass
class InMemory:
    name: str
    frame: pd.DataFrame
    digest: str = "0"

    def table(self):
        return Table(self.name, pa.table(self.frame))

    def batches(self):
        return (Table(self.name, pa.table(b)) for b in self.table().cells.to_batches(100))


def test_a_source_need_not_be_files(project):
    sources = Sources(InMemory("old", customers(500, 0)), None, InMemory("new", customers(300, 1)))
    dataset = load_dataset(project.setup(rows=50).config, sources)
    assert (len(dataset.history_labels), dataset.traffic.rows) == (500, 300)
    assert [len(part.rows) for part in dataset.traffic] == [100, 100, 100]


@pytest.mark.parametrize(
    ("pattern", "digest"),
    [
        ("k=1/a.csv", "492d5ea496056f1a6a6592241032fab764c321596317930b4fa0e1e8bc3b7470"),
        ("k=[1]/a.csv", "3504ed83581b646bf53a1d6c78e9e43dfb0ae3f3d0ce757868fcbf66274541ec"),
        ("k=*/*.csv", "0fc2ea1a466a476be908d34e44a5788d65461a94911094df42783992bc700def"),
        ("r", "f0c0725e4874d2809017e3f83692b725897662df3b2e3816b4323b2e4bc27902"),
    ],
)
def test_digests_never_change(tmp_path, pattern, digest):
    files = {"k=1/a.csv": "a,b\n1,2\n", "k=2/a.csv": "a,b\n3,4\n", "r": "1 1:2\n", "r.group": "1"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    assert source_of((pattern,), tmp_path, "data.train").digest == digest
