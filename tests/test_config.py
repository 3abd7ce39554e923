import pytest

from promotion.config import Choice, Range, load_config
from promotion.errors import InputError, without_secrets

MINIMAL = """
name = "churn"
task = "binary"
label = "y"
[data]
train = "history.csv"
[search]
[online]
traffic = "recent.csv"
"""


def load(tmp_path, old="", new=""):
    (tmp_path / "p.toml").write_text(MINIMAL.replace(old, new))
    return load_config(tmp_path / "p.toml")


def test_defaults_are_the_contracts(tmp_path):
    config = load(tmp_path)
    assert (config.search.trials, config.search.candidates, config.alias) == (100, 8, "production")
    assert (config.reward, config.online.alpha, config.online.min_days) == ("log_loss", 0.05, 7)


def test_a_space_takes_ranges_choices_and_fixed_values(tmp_path):
    space = "[search.space]\na = {low = 0, high = 9, log = true}\nb = {choices = [1, 'x']}\nc = 3"
    assert load(tmp_path, "[search]", space).search.space == {
        "a": Range(low=0, high=9, log=True),
        "b": Choice(choices=(1, "x")),
        "c": 3,
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[search]", "[search]\ntrails = 5", 'search: unknown key "trails" .did you mean "trials"'),
        ("[search]", "[search]\nalpha = 0.1", r"it belongs under \[online\]"),
        ("[online]", '[online]\npolicy = "alexp"', 'add "canary" to online.stages'),
        ("[search]", "[serch]", 'did you mean "search"'),
        ("[search]", "[search]\ntrials = -1", "search.trials = -1: it should be greater"),
        ("[search]", "[search.space]\neta = {low = 2, high = 1}", "search.space.eta: low"),
        ("[search]", "[search.space]\neta = [1, 2]", "search.space.eta .* write a value"),
        ('name = "churn"', "", "name is missing"),
        ('"churn"', "\"a' OR name != '\"", "cannot name a model"),
        ('"binary"', '"regresion"', "task = regresion"),
        ("[data]", 'alias = "latest"\n[data]', "cannot be the production alias"),
        ("[data]", "[data]\nholdout = 0.2", "either online.traffic or data.holdout"),
        ("[online]", "[online]\nalpha = nan", "online.alpha"),
        ("[online]", '[online]\nreward = "logloss"', 'did you mean "log_loss"'),
        ("[online]", '[online]\nreward = "squared_error"', "set reward_range"),
        ("[online]", '[online]\nstages = ["canary", "shadow"]', "stages must be"),
        ("[online]", "[online]\nlabel_window = 7", "is not a duration"),
        ("[online]", '[online]\nreward = "feedback"', 'needs traffic = "live"'),
        ("[online]", "[online]\ndecision = {top_k = 3}", "suits ranking"),
        ('"recent.csv"', '"live"\nmax_days = 3', "could never finish"),
        ('"recent.csv"', '"live"\nretention = "1d"', "must outlast label_window"),
        ("[online]", "[online", "not valid TOML"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, old, new)


def test_credentials_are_hidden_in_messages():
    text = "at postgresql://ann:p@ss@db/x?password=abc failed"
    assert without_secrets(text) == "at postgresql://***@db/x?password=*** failed"


@pytest.mark.parametrize("password", ["ab/cd", "12/cd", "ab cd", "a/b@c?d#e", "/cd"])
def test_a_password_is_hidden_whatever_it_holds(password):
    text = f"at postgresql://ann:{password}@db/x failed"
    assert without_secrets(text) == "at postgresql://***@db/x failed"


def test_an_address_without_a_password_is_shown():
    text = "http://mlflow:5000/api has no models:/churn@production in s3://bucket/a@b"
    assert without_secrets(text) == text
