import io
import os
import subprocess
import sysconfig
import venv

import httpx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.project import customers
from harness.servers import free_port, running
from promotion.models import packaged
from promotion.registry.packaging import load_packaged

SCHEMA = {
    "features": [
        {"name": "n", "categories": None, "dates": None},
        {"name": "c", "categories": ["007", "A", "a", "é"], "dates": None},
    ],
    "missing": ["", "NA"],
}


cells = (
    st.none()
    | st.booleans()
    | st.integers(-9, 9)
    | st.floats()
    | st.sampled_from(["7", " 007", "NA"])
)


@given(
    st.lists(
        st.fixed_dictionaries({"n": cells, "c": cells | st.sampled_from(["a", "É", "x"])}),
        min_size=1,
    )
)
def test_records_and_frames_encode_alike(records):
    encoder = packaged.Encoder(SCHEMA)
    for copies in 1, packaged.FEW_ROWS + 1:  # read by row, and by column
        each = [encoder.encode(pd.DataFrame([record] * copies))[0] for record in records]
        assert np.array_equal(encoder.encode_records(records), each, equal_nan=True)


def encode(**columns):
    return packaged.Encoder(SCHEMA).encode(pd.DataFrame(columns))


def test_the_encoder_reads_a_value_whatever_type_the_caller_gave_it():
    matrix = encode(
        c=["007", 7, " a", "A", "E\u0301", "new", None], n=["1", True, 2.5, "NA", None, 1e300, 3]
    )
    expected = [[1, 1, 2.5, np.nan, np.nan, packaged.LARGEST, 3], [0, 0, 2, 1, 3, np.nan, np.nan]]
    assert np.array_equal(matrix.T, expected, equal_nan=True)


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"n": [1]}, r"lacks the columns \['c'\]"), ({"n": ["x"], "c": ["a"]}, '"x" is not')],
)
def test_the_encoder_refuses_what_it_cannot_read(columns, message):
    with pytest.raises(ValueError, match=message):
        encode(**columns)


@pytest.fixture
def foreign_python(tmp_path):
    """An environment with our dependencies, but not this project, whose path hook it skips."""
    venv.create(folder := tmp_path / "foreign", symlinks=True)
    python = folder / "bin" / "python"
    next(folder.glob("lib/*/site-packages")).joinpath("libraries.pth").write_text(
        sysconfig.get_path("purelib")
    )
    (folder / "bin" / "uvicorn").write_text(f'#!/bin/sh\nexec "{python}" -m uvicorn "$@"\n')
    (folder / "bin" / "uvicorn").chmod(0o755)
    probe = subprocess.run([python, "-c", "import promotion"], cwd=folder, capture_output=True)
    assert b"ModuleNotFoundError" in probe.stderr
    return python


@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.slow
def test_a_promoted_version_predicts_elsewhere_as_it_did_in_shadow(project, foreign_python, task):
    traffic = customers(2000, 1, task)
    traffic.loc[:3, "city"] = ["Kraków", "東京", None, "Zürich"]
    traffic.loc[2, "spend"] = np.nan
    project.setup(task).write("recent.csv", traffic)
    result = project.promote()
    winner = next(c for c in result.candidates if c.version == result.production)
    model = load_packaged(project.store, winner.run_id)
    shadow = model.score(model.encoder.pack(project.dataset.sample.features))[:50]
    assert len(np.unique(shadow[:4], axis=0)) == 4
    request = traffic[["city", "visits", "spend"]][:50]
    project.write("request.csv", request)

    def same(predictions, rows=slice(None)):
        frame = pd.DataFrame(predictions)
        assert list(frame) == (["high", "low", "mid"] if task == "multiclass" else [0])
        assert frame.to_numpy().ravel() == pytest.approx(shadow[rows].ravel(), abs=1e-9)

    elsewhere = {
        "cwd": project.folder,
        "env": os.environ
        | {
            "MLFLOW_TRACKING_URI": project.store.tracking_uri,
            "PATH": f"{foreign_python.parent}:{os.defpath}",
        },
    }
    script = """
import mlflow, pandas as pd
for address in "models:/churn@production", "models:/churn/Production":
    predictions = mlflow.pyfunc.load_model(address).predict(pd.read_csv("request.csv"))
    print(pd.DataFrame(predictions).to_json(double_precision=15))
"""
    lines = subprocess.check_output(
        [foreign_python, "-c", script], text=True, **elsewhere
    ).splitlines()
    assert len(lines) == 2
    for line in lines:
        same(pd.read_json(io.StringIO(line)))

    port = free_port()
    serve = [
        "models",
        "serve",
        "-m",
        "models:/churn@production",
        "--env-manager=local",
        f"--port={port}",
    ]
    with running(
        [foreign_python, "-m", "mlflow", *serve], f"http://127.0.0.1:{port}/ping", **elsewhere
    ):

        def post(**content):
            response = httpx.post(
                f"http://127.0.0.1:{port}/invocations", trust_env=False, **content
            )
            assert response.status_code == 200, response.text
            return response.json()["predictions"]

        nullable = request.astype(object).where(request.notna(), None)
        records = nullable.to_dict("records")
        same(post(json={"dataframe_records": records}))
        same(post(json={"dataframe_records": records[2:3]}), slice(2, 3))
        same(post(json={"dataframe_split": nullable.to_dict("split")}))
        same(post(json={"instances": records}))
        same(post(json={"inputs": nullable.to_dict("list")}))
        same(post(content=request.to_csv(index=False), headers={"content-type": "text/csv"}))
