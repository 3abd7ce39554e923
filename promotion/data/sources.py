"""Where a round's tables come from. Only this module knows which kinds of source there are."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from promotion.config import EVENTS, Config, Query
from promotion.data.delta import Delta, is_delta
from promotion.data.files import S3, find_files
from promotion.data.parts import Listing, Part, Parts
from promotion.data.tables import Table
from promotion.errors import InputError, without_secrets


class Source(Protocol):
    """A table, wherever it is kept. Reading fails if the content no longer has its `digest`."""

    @property
    def name(self) -> str:
        """What messages call it."""

    @property
    def digest(self) -> str:
        """A hash of its content. Stored rounds are keyed by it, so its recipe must never change."""

    @property
    def manifest(self) -> Sequence[Listing]:
        """What it is made of, once it has been read."""

    def batches(self) -> Iterator[Table]:
        """Read its rows in batches of a bounded size. Raises InputError if it has none."""

    def table(self) -> Table:
        """Read all its rows at once."""


@dataclass(frozen=True)
class InMemory:
    """The `Source` of a table that has been read already."""

    digest: str
    rows: Table
    manifest: Sequence[Listing] = ()

    @property
    def name(self) -> str:
        return self.rows.name

    def batches(self) -> Iterator[Table]:
        yield self.rows

    def table(self) -> Table:
        return self.rows


@dataclass(frozen=True)
class Sources:
    """A round's sources, by their role. One that searches nothing may have only traffic."""

    train: Source | None = None
    validation: Source | None = None
    traffic: Source | None = None

    @property
    def history(self) -> Source:
        if self.train is None:
            raise InputError("this needs history; set data.train")
        return self.train

    @property
    def given(self) -> dict[str, Source]:
        return {role: source for role, source in vars(self).items() if source}


def find_sources(config: Config, with_traffic: bool = True, events: Part | None = None) -> Sources:
    """Find the sources that a config names, and take their digests.

    `events` is the logged traffic, if the config trains on it. It comes after the other parts.
    """
    base, data = config.path.parent, config.data
    named = {"data.train": data.train, "data.validation": data.validation}
    if with_traffic and not config.live:
        named["online.traffic"] = config.online.traffic
    sources = {}
    for key, addresses in filter(lambda pair: pair[1], named.items()):
        last = [events] if events and key == "data.train" else []
        own = [address for address in addresses or () if not (last and address == EVENTS)]
        parts = (*_parts(own, base, key, data.header), *last)
        name = _name(addresses or (), key)
        sources[key.partition(".")[2]] = Parts(name, parts, data.time, config.rolling)
    _refuse_shared_parts(sources)
    return Sources(**sources)


def source_of(
    addresses: Sequence[str | Query], base: Path, key: str, header: bool | None = None
) -> Source:
    """Find the source at these addresses. Paths are relative to `base`; errors name the `key`."""
    return Parts(_name(addresses, key), _parts(addresses, base, key, header))


def is_remote(config: Config) -> bool:
    """Whether taking the digests of this config's sources would ask a server."""
    roles = config.data.train, config.data.validation, config.online.traffic
    addresses = (address for role in roles for address in role or ())
    return config.trains_on_events or any(
        isinstance(address, Query) or address.startswith(S3) for address in addresses
    )


def _name(addresses: Sequence[str | Query], key: str) -> str:
    names = (f"the query of {key}" if isinstance(each, Query) else each for each in addresses)
    return without_secrets(", ".join(names))


def _parts(
    addresses: Sequence[str | Query], base: Path, key: str, header: bool | None
) -> tuple[Part, ...]:
    """A part that is there twice is kept once."""
    found: list[Part] = []
    for address in addresses:
        if isinstance(address, Query):
            from promotion.data.queries import QueryResult  # slow to import

            found.append(QueryResult(address, base, key))
        elif is_delta(address, base, key):
            found.append(Delta(address, base, key))
        else:
            found += find_files(address, base, key, header)
    return tuple({(part.digest, part.salt): part for part in found}.values())


def _refuse_shared_parts(sources: Mapping[str, Parts]) -> None:
    seen: dict[str, str] = {}
    for role, source in sources.items():
        parts = {part.digest: f"{part.name} ({role})" for part in source.parts}
        for digest in parts.keys() & seen.keys():
            raise InputError(
                f"{parts[digest]} has the same content as {seen[digest]}; "
                "rows used twice are not evidence, so give each role rows of its own"
            )
        seen |= parts
