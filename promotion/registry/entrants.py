"""Finding the models that a config's challengers name."""

import re

from mlflow.exceptions import MlflowException

from promotion.config import Challenger
from promotion.config.sections import moment
from promotion.errors import InputError, first_line
from promotion.lifecycle.records import Entrant
from promotion.registry.store import Store
from promotion.registry.versions import ENDPOINT_TAG

MOST_CHALLENGERS = 32


def find_entrants(store: Store, challengers: tuple[Challenger, ...]) -> tuple[Entrant, ...]:
    """A model that is named twice enters once."""
    if len(challengers) > MOST_CHALLENGERS:
        raise InputError(f"a round may have up to {MOST_CHALLENGERS} challengers")
    found = {entrant.name: entrant for entrant in (_find(store, given) for given in challengers)}
    return tuple({e.uri or e.name: e for e in found.values()}.values())


def _find(store: Store, given: Challenger) -> Entrant:
    entrant = Entrant(name=given.name, **given.model_dump())
    if not given.uri:
        return entrant
    if not store.exists:
        raise InputError(f"there is no model {given.uri}: {store} is empty")
    try:
        return _in_mlflow(store, entrant, given.uri)
    except MlflowException as error:
        if error.get_http_status_code() >= 500:
            raise
        raise InputError(f"there is no model {given.uri} in {store}: {first_line(error)}") from None


def _in_mlflow(store: Store, entrant: Entrant, uri: str) -> Entrant:
    client, (scheme, _, path) = store.client, uri.rstrip("/").partition(":/")
    if scheme == "runs":
        run = client.get_run(path.partition("/")[0])
        ended = run.info.end_time and run.info.end_time / 1000
        return _dated(entrant.but(files=uri, created=ended), run.data.tags)
    if re.fullmatch(r"m-[0-9a-f]{32}", path):
        for own in client.search_model_versions(f"name = '{store.name}' AND source_path = '{uri}'"):
            return _in_mlflow(store, entrant, f"models:/{own.name}/{own.version}")
        model = client.get_logged_model(path)
        created = model.last_updated_timestamp / 1000
        return _dated(entrant.but(files=model.artifact_location, created=created), model.tags)
    if not (parts := re.fullmatch(r"([^/]+)/(\d+)|([^/]+)@([\w-]+)", path)):
        raise InputError(
            f"{uri} names no version; write models:/NAME/VERSION or models:/NAME@ALIAS"
        )
    if parts[1]:
        version = client.get_model_version(parts[1], parts[2])
    else:
        version = client.get_model_version_by_alias(parts[3], parts[4])
    entrant = entrant.but(
        uri=f"models:/{version.name}/{version.version}",
        files=client.get_model_version_download_uri(version.name, version.version),
        version=str(version.version) if version.name == store.name else None,
        endpoint=entrant.endpoint or version.tags.get(ENDPOINT_TAG),
        created=version.creation_timestamp / 1000,
    )
    return _dated(entrant, version.tags)


def _dated(entrant: Entrant, tags: dict[str, str]) -> Entrant:
    """Take the end of its training period from its tags, unless the config states one."""
    if entrant.trained_until is not None or not (text := tags.get("trained_until", "").strip()):
        return entrant
    try:
        until = float(text) if re.fullmatch(r"-?\d+(\.\d+)?(e\+\d+)?", text) else moment(text)
    except ValueError:
        raise InputError(
            f'the tag trained_until of {entrant.name} is "{text[:40]}"; write 2026-05-31'
        ) from None
    return entrant.but(trained_until=until)
