"""`promotion init`: a short, commented config from a look at the user's file."""

import os
import re
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit import TOMLDocument
from tomlkit.items import Table

from promotion.config import Task, load_config
from promotion.data.files import S3
from promotion.data.invalid_values import drop_stray_rows
from promotion.data.profile import Profile, profile
from promotion.data.sources import source_of
from promotion.errors import InputError

ROLES = {
    "group": "rows with the same value are one query",
    "time": "orders the rows, and tells their days",
    "unit": "rows with the same value count as one observation",
    "id": "names a row, and is not a feature",
}


def write_config(
    path: Path,
    files: list[str],
    traffic: str | None,
    label: str | None,
    task: Task | None,
    name: str | None,
) -> Profile:
    if path.exists():
        raise InputError(f"{path} exists already; remove it, or pass another --config")
    table = source_of(tuple(files), Path.cwd(), "FILE").table()
    # Without `traffic` the config is a rolling one if there is a time, and its rounds exclude them.
    found = profile(table if traffic else drop_stray_rows(table), label, task)
    stem = re.sub(r"[^\w-]+", "-", Path(files[0]).name.partition(".")[0]).strip("-")
    name = name or stem or "model"
    train = [_relative(file, path) for file in files]
    path.parent.mkdir(parents=True, exist_ok=True)
    document = _document(found, name, train, traffic and _relative(traffic, path))
    path.write_text(document.as_string(), encoding="utf-8")
    try:
        load_config(path)
    except InputError:
        path.unlink()
        raise
    return found


def _document(found: Profile, name: str, train: list[str], traffic: str | None) -> TOMLDocument:
    document, data = tomlkit.document(), tomlkit.table()
    label = f"one of {', '.join(found.classes)}" if found.classes else "the column to predict"
    _set(document, "name", name, "the registered model")
    _set(document, "task", found.task, "binary, multiclass, regression or ranking")
    _set(document, "label", found.label, label)
    _set(document, "positive", found.positive, "the class whose probability is returned")
    files = train[0] if len(train) == 1 else train
    _set(data, "train", files, "the history; a path is relative to this file")
    if traffic is None and "time" in found.roles:
        _set(data, "holdout", "new", "each round tests on the rows that came since the last")
        data.add(
            tomlkit.comment(
                'label_delay = "30d"'.ljust(32) + "# if labels take that long to be final"
            )
        )
    elif traffic is None:
        _set(data, "holdout", 0.2, "the last fifth of the rows stands in for traffic")
    for role, meaning in ROLES.items():
        _set(data, role, found.roles.get(role), meaning)
    ignored = (
        dict.fromkeys(found.nested, "holds lists or objects; flatten it to use it")
        | dict.fromkeys(found.partial, "only some of the files have it")
        | dict.fromkeys(found.ids, "differs in every row")
        | {column: f"gives the label away: {why}" for column, why in found.leaks.items()}
    )
    if ignored:
        data["ignore"] = columns = tomlkit.array()
        for column, why in ignored.items():
            columns.add_line(column, comment=_plain(why))
        columns.add_line(indent="")
    if found.strongest:
        strongest = tomlkit.string(found.strongest).as_string()
        data.add(tomlkit.comment(f"The strongest column is {strongest}; is it known in advance?"))
    document["data"] = data
    if traffic is not None:
        document["online"] = online = tomlkit.table()
        _set(online, "traffic", traffic, "labelled rows, newer than train")
    return document


def _set(table: TOMLDocument | Table, key: str, value: Any, comment: str) -> None:
    """Set a key unless its value is None, with the comment in a column of its own."""
    if value is not None:
        table[key] = item = tomlkit.item(value).comment(_plain(comment))
        item.trivia.comment_ws = " " * max(2, 34 - len(f"{key} = {item.as_string()}"))


def _plain(comment: str) -> str:
    return "".join(character if character.isprintable() else " " for character in comment)


def _relative(file: str, config: Path) -> str:
    if file.startswith(S3) or Path(file).is_absolute():
        return file
    return Path(os.path.relpath(file, config.parent)).as_posix()
