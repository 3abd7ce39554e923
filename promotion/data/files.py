"""Files on disk or in S3: which ones a pattern names, their digests and their rows."""

import glob
import gzip
import hashlib
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path, PurePath
from typing import IO
from urllib.parse import unquote

import pyarrow as pa

from promotion.data import formats
from promotion.data.scratch import scratch_folder
from promotion.data.tables import Table
from promotion.errors import InputError, PromotionError, did_you_mean, without_secrets

S3 = "s3://"
# An archive may unpack to this many times its size. Tables reach about twenty.
MAX_INFLATION = 1000
DELTA_LOG = "_delta_log"
SIDE_FILES = (".group", ".query")
# A table with one of these keeps replaced and deleted rows in its Parquet files.
TABLE_LOGS = {DELTA_LOG: "a Delta", ".hoodie": "a Hudi", "metadata/snap-": "an Iceberg"}


@dataclass(frozen=True)
class File:
    """A local file and its SHA-256. `partition` has the columns that its folders stand for."""

    name: str
    path: Path
    digest: str
    header: bool | None
    partition: dict[str, str | None] = field(default_factory=dict)
    groups: Path | None = None  # a side file of query sizes, which the digest covers
    stamp: tuple[int, ...] = ()  # sizes and times, from before the digest was taken

    @property
    def salt(self) -> str:
        return "".join(map(str, self.partition.items()))

    def tables(self, like: Table | None) -> Iterator[Table]:
        # Query ids start from the digest, so that they are unlike those of any other file.
        queries = (self.groups, int(self.digest[:7], 16) << 32) if self.groups else None
        try:
            for path in _unpacked(self.path):
                for table in formats.read_batches(path, self.path.name, self.header, queries):
                    yield replace(table, cells=_tidy(table.cells, self))
        except (*formats.FAULTS, zipfile.BadZipFile) as error:
            self._require_unchanged()
            raise InputError(f"cannot read {self.path.name}: {formats.cause(error)}") from None
        self._require_unchanged()

    def find_line(self, row_index: int, values: Sequence[str]) -> int | None:
        """Return the number of the line that holds the row, or None unless the file is plain text.

        Titles and blank lines precede a row, so the search starts at line `row_index`.
        """
        patterns = [value.encode() for value in values if value.isascii() and '"' not in value]
        with self.path.open("rb") as lines:
            if lines.peek(4).startswith((b"PAR1", b"PK\x03\x04", b"\x1f\x8b")):
                return None
            for line_number, line in islice(enumerate(lines, 1), row_index, None):
                if patterns and all(pattern in line for pattern in patterns):
                    return line_number
        return None

    def _require_unchanged(self) -> None:
        """Fail if the file no longer has its digest, by which a round would be known."""
        touched = _stamp(self.path, self.groups) != self.stamp
        if touched and _identify(self.name, self.path).digest != self.digest:
            raise PromotionError(
                f"{self.path.name} changed while it was being read; run again once it is complete"
            )


def find_files(pattern: str, base: Path, key: str, header: bool | None) -> list[File]:
    """Find and hash the files that match, in reading order. Those in S3 are copied here."""
    if "://" in pattern and not pattern.startswith(S3):
        raise InputError(
            f'{key} = "{without_secrets(pattern)}" is neither a path nor {S3}bucket/key; for a '
            'database, write { url = "…", query = "…" }'
        )
    files = _in_s3(pattern, key) if pattern.startswith(S3) else _on_disk(pattern, base, key)
    return [replace(file, header=header) for file in files]


def _on_disk(pattern: str, base: Path, key: str) -> list[File]:
    named = base / (local := Path(pattern).expanduser())
    root, wanted = (str(local), "**") if named.exists() else _split_at_wildcard(str(local))
    if (folder := base / root).is_file():
        found = {folder: ""}
    else:
        names = glob.glob(wanted, root_dir=folder, recursive=True)  # noqa: PTH207
        paths = {folder / name: name for name in _data_files(names, wanted)}
        found = {p: name for p, name in paths.items() if p.is_file() and p.stat().st_size}
    if not found:
        hint = did_you_mean(named.name, (sibling.name for sibling in named.parent.glob("*")))
        raise InputError(f"{key}: there is no file {pattern} in {base}{hint}")
    for above in {above for path in found for above in path.resolve().parents}:
        for log in TABLE_LOGS:
            if (above / log).exists() or ("/" in log and any(above.glob(f"{log}*"))):
                raise _table_error(key, str(above), log)
    return [
        _identify(str(Path(root, name)), path, _partition(name)) for path, name in found.items()
    ]


def _in_s3(url: str, key: str) -> list[File]:
    from promotion.data.s3 import Bucket  # slow to import

    name, _, pattern = url.removeprefix(S3).partition("/")
    bucket = Bucket.open(name, f"{key}: cannot read {url}")
    root, wanted = _split_at_wildcard(pattern)
    # A side file shares its data file's name up to the last dot.
    sizes = bucket.sizes(re.sub(r"\.[^/.]*$", "", re.split(r"[*?[]", pattern)[0]))
    found, root = {pattern: ""}, root.rstrip("/") + "/" if root else ""
    if not sizes.get(pattern):  # an empty object of that name only marks a folder
        below = (k.removeprefix(root) for k, size in sizes.items() if size and k.startswith(root))
        found = {root + name: name for name in _data_files(below, wanted)}
    if not found:
        raise InputError(f"{key}: there is no file {url}")
    unlisted = {pattern[: slash.end()] for slash in re.finditer("^|/", root[: len(pattern)])}
    for log in TABLE_LOGS:
        tables = {k.partition(log)[0] for k in sizes if f"/{log}" in f"/{k}"}
        for table in tables | {above for above in unlisted if bucket.has_any(above + log)}:
            if any(k.startswith(table) for k in found):
                raise _table_error(key, f"{S3}{name}/{table}", log)
    folder, copies, sides = scratch_folder(), {}, dict[Path, str]()
    for number, k in enumerate(found):
        # A key need not be a valid path, so each gets a folder of its own.
        copies[copy := folder / str(number) / (PurePath(k).name.strip(".") or "data")] = k
        pairs = zip(_side_files(str(copy)), _side_files(k), strict=True)
        sides |= {Path(own): side for own, side in pairs if side in sizes}
    bucket.fetch(copies | sides)
    return [_identify(f"{S3}{name}/{k}", copy, _partition(found[k])) for copy, k in copies.items()]


def _table_error(key: str, folder: str, log: str) -> InputError:
    advice = "name that folder itself" if log == DELTA_LOG else "export it as plain Parquet"
    return InputError(
        f"{key}: {folder} is {TABLE_LOGS[log]} table, whose files also hold deleted and "
        f"replaced rows; {advice}"
    )


def _identify(name: str, path: Path, partition: dict[str, str | None] | None = None) -> File:
    try:
        groups = next((p for p in map(Path, _side_files(str(path))) if p.is_file()), None)
        stamp = _stamp(path, groups)
        with path.open("rb") as stream:
            if not stream.peek(1):
                raise InputError(f"{path.name} is empty")
            digest = hashlib.file_digest(stream, "sha256")
        digest.update(groups.read_bytes() if groups else b"")
        return File(name, path, digest.hexdigest(), None, partition or {}, groups, stamp)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _stamp(*paths: Path | None) -> tuple[int, ...]:
    stats = [path.stat() for path in paths if path and path.exists()]
    return tuple(n for s in stats for n in (s.st_size, s.st_mtime_ns, s.st_ctime_ns))


def _split_at_wildcard(pattern: str) -> tuple[str, str]:
    """Split a pattern into the folder above its first wildcard, and the rest ("**" if none)."""
    if not (wildcard := re.search(r"[*?[]", pattern)):
        return pattern, "**"
    cut = pattern.rfind("/", 0, wildcard.start()) + 1
    return pattern[:cut], pattern[cut:]


def _data_files(names: Iterable[str], pattern: str) -> list[str]:
    """Pick the data files among `names` that match, in natural order. Both are below one folder."""
    wanted = _parts(pattern)
    found = (n for n in names if not n.endswith(SIDE_FILES) and _fits(_parts(n), wanted))
    return sorted(found, key=_natural)


def _side_files(name: str) -> list[str]:
    """List the places where a file's query sizes may lie."""
    stems = name, name.removesuffix(PurePath(name).suffix)
    return [stem + ending for stem in stems for ending in SIDE_FILES]


def _partition(name: str) -> dict[str, str | None]:
    """Read the columns that folders named like country=NO stand for."""
    pairs = (folder.split("=", 1) for folder in _parts(name)[:-1] if "=" in folder)
    return {k: None if v == "__HIVE_DEFAULT_PARTITION__" else unquote(v) for k, v in pairs}


def _parts(name: str) -> list[str]:
    return [part for part in name.split("/") if part]


def _fits(parts: Sequence[str], wanted: Sequence[str]) -> bool:
    """Match a path to a glob. No wildcard takes Spark's _temporary/, _SUCCESS or a .crc file."""
    if not parts or not wanted:
        return not parts and not wanted
    hidden = parts[0].startswith(("_", ".")) and not ("=" in parts[0] and len(parts) > 1)
    if wanted[0] == "**":
        if len(wanted) > 1 and _fits(parts, wanted[1:]):
            return True
        return not hidden and (len(parts) == len(wanted) == 1 or _fits(parts[1:], wanted))
    shown = not hidden or wanted[0].startswith(parts[0][0])
    return shown and fnmatchcase(parts[0], wanted[0]) and _fits(parts[1:], wanted[1:])


def _natural(name: str) -> list[int | str]:
    """Make a sort key under which day9 comes before day10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


def _unpacked(path: Path) -> Iterator[Path]:
    """Yield the file itself, or a temporary copy of each file in it if it is an archive."""
    with path.open("rb") as stream:
        magic = stream.read(4)
    limit = max(MAX_INFLATION * path.stat().st_size, 100 << 20)
    if magic.startswith(b"\x1f\x8b"):
        with gzip.open(path) as member:
            yield from _copied(member, limit)
    elif magic == b"PK\x03\x04":
        with zipfile.ZipFile(path) as archive:
            if "[Content_Types].xml" in archive.namelist():
                raise ValueError("it is a workbook; save the sheet as CSV")
            for name in sorted(_data_files(archive.namelist(), "**")):
                if not name.endswith("/") and "readme" not in name.lower():
                    with archive.open(name) as member:
                        yield from _copied(member, limit)
    else:
        yield path


def _copied(member: IO[bytes] | gzip.GzipFile, limit: int) -> Iterator[Path]:
    with (path := scratch_folder() / "member").open("wb") as copy:
        while block := member.read(1 << 20):
            if copy.write(block) and copy.tell() > limit:
                raise ValueError(f"it unpacks to over {MAX_INFLATION:,} times its size")
    yield path
    path.unlink()


def _tidy(cells: pa.Table, file: File) -> pa.Table:
    names = [name.strip() for name in cells.column_names]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f'it has two columns named "{repeated[0]}"; rename one')
    cells = cells.rename_columns(names)
    for name, value in file.partition.items():
        if name not in names:
            whole = re.fullmatch(r"0|-?[1-9]\d{0,17}", value or "")
            cell = pa.scalar(int(whole[0]) if whole else value)
            cells = cells.append_column(name, pa.repeat(cell, len(cells)))
    return cells
