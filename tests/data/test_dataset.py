import gzip
import io
import zipfile
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from harness.project import Project, customers
from promotion.errors import InputError


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path).setup(rows=300)


def contents(dataset):
    parts = dataset.train, dataset.validation, dataset.sample
    tables = [
        rows.features.astype({"city": "str"}).assign(y=dataset.labels(rows)) for rows in parts
    ]
    return pd.concat(tables, keys=range(3))


def csv(frame, **options):
    return frame.to_csv(index=False, **options)


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


SAVED_AS = {
    "semicolons and decimal commas": lambda f: csv(f, sep=";", decimal=",").encode(),
    "tabs": lambda f: csv(f, sep="\t").encode(),
    "byte order mark and CRLF": lambda f: csv(f, lineterminator="\r\n").encode("utf-8-sig"),
    "title": lambda f: ("Customer export\n\n" + csv(f)).encode(),
    "padded title": lambda f: ("Customer export,,,\n,,,\n" + csv(f)).encode(),
    "empty rows": lambda f: csv(f).replace("no\n", "no\n\n,,,\n", 5).encode(),
    "index column": lambda f: f.to_csv().encode(),
    "missing markers": lambda f: csv(f, na_rep="NA").encode(),
    "label case": lambda f: csv(f).replace(",yes", ",YES", 20).encode(),
    "all quoted": lambda f: csv(f, quoting=1).encode(),
    "parquet": lambda f: f.to_parquet(),
    "mixed line ends": lambda f: csv(f).replace("no\n", "no\r\n").encode(),
    "line of spaces": lambda f: csv(f).replace("no\n", "no\n   \n", 1).encode(),
    "typographic minus": lambda f: csv(f).replace("\n-", "\n−").encode(),
    "utf-16": lambda f: csv(f, sep="\t").encode("utf-16"),
    "json lines": lambda f: f.to_json(orient="records", lines=True).encode(),
    "gzip": lambda f: gzip.compress(csv(f).encode()),
    "zip": lambda f: zipped({"a.csv": csv(f[:99]), "b.csv": csv(f[99:]), "__MACOSX/._a.csv": "x"}),
    "header repeated": lambda f: (csv(f[:99]) + csv(f[99:])).encode(),
    "padded footer": lambda f: (csv(f) + "Total,912,,\n").encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(project, form):
    expected = contents(project.dataset)
    for seed, name in enumerate(["history.csv", "recent.csv"]):
        (project.folder / name).write_bytes(SAVED_AS[form](customers(300, seed)))
    assert_frame_equal(contents(project.dataset), expected)


def test_globs_join_files_in_natural_order_whatever_their_columns_order(project):
    expected, frame = contents(project.dataset), customers(300, 1)
    project.write("day9.csv", frame[:100].rename(columns=str.upper))
    (project.folder / "day10.csv.gz").write_bytes(
        gzip.compress(csv(frame[100:].iloc[:, ::-1]).encode())
    )
    assert_frame_equal(contents(project.configure(online={"traffic": "day*"}).dataset), expected)


def test_types_come_from_the_whole_column(project):
    frame = customers(40_000, 0).assign(visits=[*["1"] * 39_999, "1.6"], zip="01234")
    project.write("history.csv", frame)
    dataset = project.configure(data={"holdout": 0.2}, online={"traffic": None}).dataset
    assert dataset.sample.features["visits"].iloc[-1] == 1.6
    assert dataset.schema.features[-1].categories == ("01234",)


def test_svmlight_features_are_named_by_index_and_absent_means_zero(project):
    history = [f"{i % 3} qid:{i // 4} 1:{i} 3:0.5 # doc {i}" for i in range(40)]
    (project.folder / "history.txt").write_text("\n".join(history))
    (project.folder / "recent.txt").write_text("1 qid:70 1:2\n0 qid:71 2:4\n0 qid:70 1:3\n")
    project.configure(
        "ranking",
        {"train": "history.txt", "group": None},
        online={"traffic": "recent.txt"},
        label=None,
    )
    traffic = project.dataset.sample
    assert traffic.features.to_dict("list") == {"f1": [2, 3, 0], "f2": [0, 0, 4], "f3": [0, 0, 0]}
    assert traffic.starts.tolist() == [0, 2]


@pytest.mark.parametrize("seed", range(5))
def test_splits_keep_units_and_queries_whole_and_hold_out_the_latest(project, seed):
    frame = customers(800, seed, "ranking")
    users = np.random.default_rng(seed).integers(30, size=100).repeat(8)
    frame = frame.assign(
        user=users, at=pd.Timestamp("2024-01-01") + pd.to_timedelta(frame["query"], "h")
    )
    project.write("history.csv", frame.sample(frac=1, random_state=seed))
    data = {"holdout": 0.25, "unit": "user", "time": "at"}
    dataset = project.configure("ranking", data, online={"traffic": None}).dataset
    train, validation, traffic = dataset.train, dataset.validation, dataset.sample
    assert (len(train) + len(validation), len(traffic)) == (600, 200)
    assert len(validation) == pytest.approx(120, abs=25)
    assert set(train.units).isdisjoint(validation.units)
    assert set(traffic.queries).isdisjoint({*train.queries, *validation.queries})
    assert traffic.times.values.min() > max(train.times.values.max(), validation.times.values.max())
    assert list(train.features) == ["spend", "visits", "city"]


def test_a_validation_file_loses_the_units_that_training_has(project):
    for seed, name in enumerate(["history.csv", "recent.csv", "check.csv"]):
        project.write(name, customers(300, seed).assign(user=np.arange(300) + 100 * seed))
    dataset = project.configure(data={"validation": "check.csv", "unit": "user"}).dataset
    assert (len(dataset.train), len(dataset.validation)) == (300, 200)
    assert "100 validation rows share" in dataset.notes[0]


def test_rows_without_a_label_are_counted_and_left_out(project):
    frame = customers(300, 1)
    project.write("recent.csv", frame.assign(y=frame["y"].mask(frame.index < 7)))
    assert len(project.dataset.sample) == 293
    assert "7 rows of recent.csv have no label" in project.dataset.notes[0]


@pytest.mark.parametrize(
    ("no", "yes", "positive", "names"),
    [
        ("0.0", "1.0", None, ("0", "1")),
        ("-1", "+1", None, ("-1", "1")),
        ("False", "TRUE", None, ("False", "TRUE")),
        ("stay", "churn", "Churn", ("stay", "churn")),
        ("1", "0", 0, ("1", "0")),
    ],
)
def test_the_positive_class(project, no, yes, positive, names):
    project.write("history.csv", customers(300, 0).replace({"no": no, "yes": yes}))
    project.configure(data={"holdout": 0.2}, online={"traffic": None}, positive=positive)
    assert project.dataset.classes.names == names


def test_a_resampled_query_counts_once(project):
    frame = customers(80, 1, "ranking")
    project.setup("ranking").write(
        "recent.csv", pd.concat([frame, frame.assign(query=-frame["query"])])
    )
    assert len(project.dataset.sample.starts) == 10


def test_rows_exported_again_and_again_count_once(project):
    frame = customers(100, 1).dropna(subset="spend")
    project.setup().write("recent.csv", pd.concat([frame[:day] for day in range(10, 101, 10)]))
    assert len(project.dataset.sample) == len(frame)


def test_ordinary_duplicates_are_no_overlap(project):
    for seed, name in enumerate(["history.csv", "recent.csv"]):
        project.write(name, customers(3000, seed).round(1))
    assert len(project.dataset.sample) == 3000


def test_traffic_older_than_history_is_refused_but_an_equal_time_is_not(project):
    project.configure(data={"time": "at"}).write(
        "history.csv", customers(300, 0).assign(at="2024-05-02")
    )
    project.write("recent.csv", customers(300, 1).assign(at="2024-05-02"))
    assert len(project.dataset.sample) == 300
    project.write("recent.csv", customers(300, 1).assign(at="2024-05-01"))
    with pytest.raises(InputError, match="starts at 2024-05-01, before history"):
        _ = project.dataset


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "history.csv",
            lambda f: f.rename(columns={"y": "y2"}),
            'no column "y" .did you mean "y2"',
        ),
        ("history.csv", lambda f: f.assign(y="no"), 'have the one label "no"'),
        ("history.csv", lambda f: f.assign(y=f["visits"]), "too many for a binary task"),
        ("history.csv", lambda f: f.replace({"yes": "a", "no": "b"}), "set positive"),
        ("history.csv", lambda f: f.rename(columns={"city": "spend"}), 'two columns named "spend"'),
        ("history.csv", lambda f: f.assign(city='{"a": 1}'), "holds lists or objects"),
        ("history.csv", lambda f: f[["y"]], "reads as one column"),
        ("recent.csv", lambda f: f[:0], "recent.csv has no rows"),
        ("recent.csv", lambda f: f.assign(y=None), "no row has a label"),
        ("recent.csv", lambda f: f.drop(columns="city"), 'recent.csv has no column "city"'),
        ("recent.csv", lambda f: f.assign(spend=None), '"spend": it is empty in all traffic'),
        ("recent.csv", lambda f: f.assign(visits="many"), '"many" is not a number'),
        ("recent.csv", lambda f: f.replace({"yes": "1"}), '"1" is none of history\'s classes'),
        ("recent.csv", lambda f: customers(300, 0), "same content as history.csv"),
        ("recent.csv", lambda f: pd.concat([f, customers(300, 0)[:60]]), "overlap the history"),
    ],
)
def test_bad_data_is_refused_by_name(project, name, change, message):
    project.write(name, change(customers(300, int(name == "recent.csv"))))
    with pytest.raises(InputError, match=message):
        _ = project.dataset


@pytest.mark.parametrize("line", ["300 rows exported", "1,2,Oslo, Norway,no"])
def test_a_line_with_other_fields_is_named_and_never_shifted_into_place(project, line):
    (project.folder / "history.csv").write_text(csv(customers(300, 0)) + line + "\n")
    with pytest.raises(InputError, match=r"rows exported. does not have 4|line 302 has 5 fields"):
        _ = project.dataset


def test_windows_text_is_decoded(project):
    frame = customers(300, 0).replace({"東京": "Besançon"})
    (project.folder / "history.csv").write_bytes(csv(frame).encode("cp1252"))
    assert project.dataset.schema.features[2].categories == (
        "Besançon",
        "Oslo",
        "São Paulo",
        "Zürich",
    )


def test_a_file_without_a_header_keeps_its_first_row(project):
    expected = contents(project.dataset).to_numpy()
    for seed, name in enumerate(["history.csv", "recent.csv"]):
        customers(300, seed).to_csv(project.folder / name, index=False, header=False)
    dataset = project.configure(label="4").dataset
    assert np.array_equal(
        dataset.sample.features["column1"], expected[300:, 0].astype(float), equal_nan=True
    )


def test_a_partitioned_parquet_folder_gets_its_columns_back(project):
    customers(300, 1).dropna().to_parquet(
        project.folder / "recent", partition_cols=["city"], index=False
    )
    (project.folder / "recent" / "_SUCCESS").touch()
    found = project.configure(online={"traffic": "recent"}).dataset.sample.features
    assert (
        found["city"].value_counts().to_dict()
        == customers(300, 1).dropna()["city"].value_counts().to_dict()
    )


def test_svmlight_queries_may_come_from_a_side_file(project):
    (project.folder / "rank.txt").write_text("".join(f"{i % 3} 1:{i}\n" for i in range(40)))
    (project.folder / "rank.txt.query").write_text("10\n" * 3 + "4\n6\n")
    data = {"train": "rank.txt", "group": None, "holdout": 0.25}
    assert project.configure(
        "ranking", data, online={"traffic": None}
    ).dataset.sample.starts.tolist() == [0, 4]
    (project.folder / "rank.txt.query").write_text("10\n")
    with pytest.raises(InputError, match="adds up to 10"):
        _ = project.dataset


def test_history_settles_how_traffic_spells_dates_and_decimals(project):
    days = pd.date_range("2024-01-01", periods=300).strftime("%d/%m/%Y")
    project.write("history.csv", customers(300, 0).assign(joined=days, price="0,5"))
    project.write("recent.csv", customers(300, 1).assign(joined="01/02/1970", price="1,250"))
    first = project.dataset.sample.features.iloc[0]
    assert (first["joined"], first["price"]) == (31, 1.25)


@pytest.mark.parametrize(
    ("data", "ids", "refused"),
    [
        ({"id": "row_id"}, 290, True),
        ({"ignore": ["row_id"]}, 290, True),
        ({"ignore": ["row_id"]}, 0, False),
    ],
)
def test_row_ids_that_history_has_are_refused_unless_each_file_counts_anew(
    project, data, ids, refused
):
    project.configure(data=data).write("history.csv", customers(300, 0).assign(row_id=range(300)))
    project.write("recent.csv", customers(300, 1).assign(row_id=range(ids, ids + 300)))
    with pytest.raises(InputError, match="10 ids overlap") if refused else nullcontext():
        assert len(project.dataset.sample) == 300


@pytest.mark.slow
def test_a_text_column_with_a_million_values_is_handled(project):
    frame = customers(1_000_000, 0)
    frame.assign(note=frame.index.astype(str) + "x").to_parquet(project.folder / "history.csv")
    dataset = project.configure(data={"holdout": 0.01}, online={"traffic": None}).dataset
    assert dataset.schema.features[-1].categories == ()


@pytest.mark.parametrize(
    ("line", "message"), [(b"1,2\n", "number of fields|have 4 fields"), (b"1,2,\xe9,no\n", "UTF-8")]
)
def test_a_bad_line_far_down_a_file_is_refused_for_its_own_cause(project, line, message):
    rows = 6000 if message != "UTF-8" else 60_000
    (project.folder / "history.csv").write_bytes(csv(customers(rows, 0)).encode() + line)
    with pytest.raises(InputError, match=message):
        _ = project.dataset


def with_codes(project, history, traffic):
    project.write("history.csv", customers(300, 0).assign(code=np.resize(history, 300)))
    project.write("recent.csv", customers(300, 1).assign(code=np.resize(traffic, 300)))
    return project


CODES = [str(1_234_567_890_123_456_701 + n) for n in range(6)]


@pytest.mark.parametrize(
    ("traffic", "message"),
    [
        (["1,23457E+18"], '"code": 100% of its values.*"1,23457E.18"'),
        ([f"M-{code}" for code in CODES] * 8 + CODES[:1], '"code": 98% of its values.*"M-123'),
        ([str(float(CODES[0]))], '"code": .* has lost digits'),
    ],
)
def test_a_category_whose_values_in_traffic_are_unknown_is_refused(project, traffic, message):
    with pytest.raises(InputError, match=message):
        _ = with_codes(project, CODES, traffic).dataset


@pytest.mark.parametrize(
    ("history", "traffic"),
    [
        (np.repeat(["Jan", "Feb", "Mar", "Apr"], 75), ["May"]),
        ([f"a{n}" for n in range(300)], [f"b{n}" for n in range(300)]),
        (["Jan"], ["Feb"]),
        (["a", "b", "007"], ["A", "7.0"]),
        (["a", "b"], ["a", "c", "d"]),
        (["a", "b"], ["c"] + [""] * 99),
    ],
)
def test_values_that_are_new_as_usual_or_few_or_respelled_pass(project, history, traffic):
    assert with_codes(project, history, traffic).dataset.traffic.rows == 300
