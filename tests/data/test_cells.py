"""A cell means the same in training, in shadow and to a caller, whatever reader it went through."""

import io
import json
import tempfile
import uuid
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.project import Project
from promotion.data import cells, formats
from promotion.data.columns import Column
from promotion.errors import InputError
from promotion.models import packaged

ROWS, LONG = 60, 1_234_567_890_123_456_000
MOMENTS = [datetime(2024, 5, 16, 9, 30), datetime(1969, 1, 13), datetime(2031, 12, 25, 23, 5)]
# What one column of a text file may hold.
WRITTEN = [
    ["1", "2.5", " 3 ", "-1e3", "+4", "inf", "NA", "#NA", ""],
    ["true", "FALSE", "True", ""],
    ["$1,234.50", "$3.00", "($7.25)", *(f"${n}.10" for n in range(40))],
    ["1,5", "0,25", "-7,125", "1234,5", ""],
    ["007", "7", "7.0", "010", "1e1", "null"],
    [
        "Oslo",
        "oslo",
        " Oslo",
        "東京",
        "é",
        "na",
        "NA",
        "None",
        "TRUE",
        "true",
        "1.50",
        "1.5",
        "a\nb",
    ],
    [f"0{LONG + n}" for n in range(3)],
    ["2024-05-16", "9999-12-31", "0001-01-01", "infinity", "0000-00-00", ""],
    *(
        [moment.strftime(form) for moment in MOMENTS] + [""]
        for form in ("%Y/%m/%d", "%d.%m.%Y %H:%M", "%Y-%m-%d %H:%M:%S UTC", "%b %d, %Y")
    ),
]
TYPED = [
    *(pa.array([1, 2, 100, None], t) for t in (pa.int8(), pa.uint16(), pa.int64(), pa.uint64())),
    *(
        pa.array([0.5, -0.1, 3, None]).cast(t, safe=False)
        for t in ("float16", "float32", "float64")
    ),
    pa.array([True, False, None]),
    pa.array([Decimal("1.50"), Decimal("-22.25"), None]),
    *(pa.array(["a", "007", "NA", None], t) for t in (pa.large_string(), pa.string_view())),
    pa.array(["a", "b", None]).dictionary_encode(),
    pa.array([b"a", b"b", None]),
    pa.array([uuid.UUID(int=n).bytes for n in (1, 2)], pa.uuid()),
    *(pa.array([date(2024, 5, 16), date(1950, 1, 2), None], t) for t in (pa.date32(), pa.date64())),
    *(pa.array([*MOMENTS, None], pa.timestamp(*t)) for t in (["s"], ["ns"], ["us", "Europe/Oslo"])),
    pa.array([datetime(9999, 12, 31), MOMENTS[0]], pa.timestamp("ms")),
    *(pa.array([time(9, 30), time(23, 5, 1), None], t) for t in (pa.time32("s"), pa.time64("ns"))),
    *(pa.array([timedelta(3), -timedelta(hours=5), None], pa.duration(u)) for u in ("s", "ns")),
    pa.array(pd.period_range("2024-01", periods=3, freq="M")),
    pa.nulls(2),
]


def encoder_and_shadow(folder, categorical=()):
    project = Project(Path(folder))
    data = {"train": "history", "categorical": list(categorical)}
    dataset = project.configure(data=data, online={"traffic": "recent"}).dataset
    encoder = packaged.Encoder(json.loads(json.dumps(asdict(dataset.schema))))
    return encoder, encoder.pack(dataset.sample.features)


def assert_all_read_alike(encoder, shadow, frame, forms=("csv", "json")):
    many = pd.concat([frame] * (packaged.FEW_ROWS // len(frame) + 1))
    callers = {"pandas": encoder.encode(frame), "many rows": encoder.encode(many)[: len(frame)]}
    if "csv" in forms:
        text = frame.to_csv(index=False)
        callers["csv"] = encoder.encode(pd.read_csv(io.StringIO(text)))
        as_text = pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False)
        callers["csv as text"] = encoder.encode_records(as_text.to_dict("records"))
    if "json" in forms:
        text = frame.to_json(orient="records", date_format="iso", default_handler=str)
        records = json.loads(text)
        callers["json"] = encoder.encode_records(records)
        callers["json, a row at a time"] = np.vstack([encoder.encode_records([r]) for r in records])
    for name, matrix in callers.items():
        assert np.allclose(matrix, shadow, rtol=1e-6, atol=0, equal_nan=True), name


def drawn(pool, seed):
    rng = np.random.default_rng(seed)
    places = rng.permutation(np.resize(np.arange(len(pool)), ROWS))
    labels = {"n": rng.normal(size=ROWS).round(4), "y": np.arange(ROWS) % 2}
    return places, labels


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(WRITTEN), min_size=1, max_size=4), st.booleans(), st.integers(0, 99)
)
@pytest.mark.slow
def test_a_text_file_reads_the_same_for_any_caller(pools, categorical, seed):
    with tempfile.TemporaryDirectory() as folder:
        for number, name in enumerate(["history", "recent"]):
            columns = {f"c{i}": np.array(p)[drawn(p, seed + i)[0]] for i, p in enumerate(pools)}
            frame = pd.DataFrame(columns | drawn(pools, seed + number)[1])
            frame.to_csv(Path(folder, name), index=False)
        encoder, shadow = encoder_and_shadow(folder, ["c0"] * categorical)
        raw = pd.read_csv(Path(folder, "recent"))
    # JSON has no infinity.
    assert_all_read_alike(encoder, shadow, raw, ["csv"] if WRITTEN[0] in pools else ["csv", "json"])


@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize("pool", TYPED, ids=lambda pool: str(pool.type))
def test_every_arrow_type_reads_the_same_for_any_caller(tmp_path, pool, categorical):
    for seed, name in enumerate(["history", "recent"]):
        places, others = drawn(pool, seed)
        column = pa.concat_arrays([pool[place : place + 1] for place in places])
        pq.write_table(pa.table({"c": column} | others), tmp_path / name)
    encoder, shadow = encoder_and_shadow(tmp_path, ["c"] * categorical)
    # pandas writes bytes as b'a' in CSV, cannot write some of them as JSON, and rounds a float16.
    forms = () if pool.type in (pa.binary(), pa.uuid(), pa.float16()) else ("csv", "json")
    forms = ["csv"] if isinstance(pool.type, pa.ExtensionType) else forms
    assert_all_read_alike(encoder, shadow, pd.read_parquet(tmp_path / "recent"), forms)
    present = len(pool) - pool.null_count - ("NA" in pool.to_pylist())
    assert len(np.unique(shadow[~np.isnan(shadow[:, 0]), 0])) == present


@pytest.mark.parametrize(
    "text",
    [
        "2024-05-16 21:30:00 UTC",
        "2024-05-16T21:30:00.0000000Z",
        "2024-05-16 23:30:00+02",
        "2024-05-16 14:30:00.000 -0700",
        "2024-05-16 21:30:00.000 Z",
        "2024-05-16 17:30:00.000 America/New_York",
        "2024-05-16T23:30:00+02:00[Europe/Oslo]",
        "2024-05-16-21.30.00.000000",
        "2024/5/16 9:30 PM",
        "16-MAY-24 09.30.00.000000 PM",
        "20240516T213000",
    ],
)
@pytest.mark.parametrize("many", [1, 1000])
def test_the_times_that_warehouses_export(monkeypatch, text, many):
    monkeypatch.setattr(cells, "MANY", many)
    column, expected = (
        Column("f", "x", pa.chunked_array([[text]])),
        datetime(2024, 5, 16, 21, 30, tzinfo=UTC),
    )
    assert column.kind().name == "date"
    assert column.times().values == [expected.timestamp()]
    assert column.kind().values([text]) == pytest.approx([expected.timestamp() / 86_400], abs=1e-9)


@pytest.mark.slow
def test_codes_saved_as_integers_in_one_file_and_as_floats_in_another_are_the_same(project):
    frame = pd.DataFrame(
        {"k": np.arange(200) % 4, "u": np.arange(200) % 50, "y": np.arange(200) % 3}
    )
    project.write("m1.csv", frame)
    project.write("m2.csv", frame.astype(float))
    data = {"train": "m*.csv", "categorical": ["k"], "unit": "u", "holdout": 0.1}
    dataset = project.configure("regression", data, online={"traffic": None}).dataset
    assert dataset.schema.features[0].categories == ("0", "1", "2", "3")
    assert pd.concat([dataset.train.units, dataset.validation.units]).nunique() == 50


def test_long_codes_stay_apart_and_a_float_that_has_lost_their_digits_is_refused():
    codes = cells.Codes([str(LONG), str(LONG + 1), str(2 * LONG)], ())
    assert [codes.of(cell) for cell in (LONG + 1, f"{LONG}.0", float(2 * LONG))] == [1, 0, 2]
    with pytest.raises(ValueError, match="has lost digits"):
        codes.of(float(LONG))


@pytest.mark.parametrize("history", [["1,5", "2.000", "950"], ["2.000", "950", "3.500"]])
def test_historys_thousands_are_thousands_in_traffic_without_a_comma(project, monkeypatch, history):
    monkeypatch.setattr(formats, "BATCH_CELLS", 1000)
    for name, texts in ("history.csv", history), ("recent.csv", ["2.000", "950", "1.250"]):
        column = np.resize(texts, 3000)
        other = [f"{len(name)}{row},5" for row in range(3000)]
        pd.DataFrame({"x": column, "other": other, "y": column}).to_csv(
            project.folder / name, sep=";", index=False
        )
    dataset = project.configure("regression").dataset
    assert {*dataset.sample.features["x"]} == {*dataset.sample.labels} == {2000, 950, 1250}
    encoder = packaged.Encoder(asdict(dataset.schema))
    assert encoder.encode_records([{"x": "2.000", "other": 2.0}]).tolist() == [[2000, 2]]


def test_a_date_that_fits_no_format_is_refused_in_training_and_not_in_serving():
    with pytest.raises(InputError, match='cannot read "2024-13-45"'):
        Column("f", "x", pa.chunked_array([["2024-01-02", "2024-13-45"]])).kind()


@pytest.mark.parametrize("number", [45_296, 1_715_817_600, 202_405])
def test_a_number_that_may_be_a_spreadsheets_date_or_unix_time_is_refused(number):
    assert cells.Kind("date").values([20_240_516, 1_715_817_600_000]).tolist() == [19_859] * 2
    with pytest.raises(ValueError, match="cannot read"):
        cells.Kind("date").values([number])


def test_an_older_xgboost_is_refused(monkeypatch):
    monkeypatch.setattr(packaged.xgb, "__version__", "3.0.5")
    with pytest.raises(ValueError, match=r"needs XGBoost 3\.1"):
        packaged.load((Path(__file__).parents[1] / "formats/1/booster.ubj").read_bytes())


@pytest.mark.parametrize("many", [1, 1000])
@pytest.mark.parametrize(
    "number", [1_715_817_600_000, 1_701_011_200_000, -4e11, 0, 253_402_214_400_000]
)
def test_milliseconds_since_1970_are_a_date_as_text_too(monkeypatch, number, many):
    monkeypatch.setattr(cells, "MANY", many)
    days = cells.Kind("date", "%d/%m/%Y").values([number, str(number)])
    assert days == pytest.approx([number / 86_400_000] * 2)


@pytest.mark.parametrize("form", [int, str])
@pytest.mark.parametrize("number", [20_240_516_093_000, 1_715_817_600_000_000])
def test_other_long_numbers_are_not_taken_for_milliseconds(number, form):
    with pytest.raises(ValueError, match="cannot read"):
        cells.Kind("date").values([form(number)])


@pytest.mark.parametrize("spelling", [None, ".", ",", cells.GROUPED])
def test_a_number_never_changes_with_the_cells_beside_it(spelling):
    texts = ["2.125", "2,125", "10.5", "10,5", "7", "1.234,5", "1,234.5", "$-2.125", "0.125"]
    read, meanings = cells.Kind("number", spelling).values, {text: set() for text in texts}
    for pair in product(texts, repeat=2):
        with suppress(ValueError):
            meanings[pair[0]].add(read(pair)[0])
    if spelling is None:  # alone it is refused
        del meanings["2,125"]
    assert {text: found for text, found in meanings.items() if len(found) != 1} == {}
