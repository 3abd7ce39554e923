"""A registered model's versions, aliases and stages. Every write here can be repeated."""

import logging
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mlflow.entities.model_registry import ModelVersion, RegisteredModel

from promotion.config import DEFAULT_ALIAS
from promotion.errors import InputError, RegistryError, did_you_mean, first_line, quoted
from promotion.registry.retries import persist
from promotion.registry.store import Store, all_pages, if_exists

log = logging.getLogger(__name__)

# The version of the tags below; docs/architecture.md lists them.
TAG_FORMAT = "1"
CHALLENGER_TAG, ENDPOINT_TAG = "promotion.challenger", "promotion.endpoint"
STAGING = re.compile(r"staging-\d+")


@dataclass(frozen=True)
class Production:
    """The version in production, and the repair to make if the stage names another."""

    version: str | None
    conflict: str | None = None

    def agreed(self) -> str | None:
        if self.conflict:
            raise RegistryError(self.conflict)
        return self.version


@dataclass(frozen=True)
class Versions:
    """The versions of the store's registered model."""

    store: Store

    def tags(self) -> dict[str, str]:
        return dict(model.tags) if (model := self._model()) else {}

    def aliases(self) -> dict[str, str]:
        return _aliases(self._model())

    def fingerprint(self) -> object:
        """Changes whenever an alias, the Production stage or a tag of the model does."""
        model = self._model()
        return model and (_aliases(model), model.tags, model.last_updated_timestamp)

    def get(self, version: str) -> ModelVersion | None:
        return self._find(lambda: self.store.client.get_model_version(self.store.name, version))

    def tagged(self, key: str, value: str) -> list[ModelVersion]:
        return self._search(f"tags.`{key}` = '{value}'")

    def having(self, key: str) -> list[ModelVersion]:
        return self._search(f"tags.`{key}` LIKE '%'")

    def production(self, alias: str) -> Production:
        """The alias is the truth. A model with only a Production stage is adopted."""
        model = self._model()
        latest = (model.latest_versions or []) if model else []
        staged = next((str(v.version) for v in latest if v.current_stage == "Production"), None)
        version = _aliases(model).get(alias, staged if alias == DEFAULT_ALIAS else None)
        if version is None or staged in (None, version):
            return Production(version)
        return Production(
            version,
            f'"{self.store.name}" has the alias @{alias} on version {version}, but version '
            f"{staged} in the Production stage; run `promotion rollback --to {version}` or "
            f"`promotion rollback --to {staged}` to put both on the one that should serve",
        )

    def require_alias(self, alias: str) -> None:
        """A misspelled alias must not pass for "nothing is in production yet"."""
        if alias != DEFAULT_ALIAS and alias not in (aliases := self.aliases()):
            raise InputError(
                f'"{self.store.name}" has no alias "{alias}"{did_you_mean(alias, aliases)} in '
                f"{self.store}; set it on the version in production, or correct alias"
            )

    def refuse_other_aliases(self, alias: str) -> None:
        """For a model with nothing under `alias`: another of its aliases may be what serves."""
        if others := sorted(name for name in self.aliases() if not STAGING.fullmatch(name)):
            raise InputError(
                f'"{self.store.name}" has no alias "{alias}", but it has {quoted(others)}; if that '
                f'is what serves, name it in the config, as in alias = "{others[0]}"; or else put '
                "a version in production with `promotion rollback --to VERSION`"
            )

    def lost_files(self, version: str) -> str | None:
        """Where the files of a version that we made were, if they are known to be gone."""
        found = self.get(version)
        if found is None or "promotion.format" not in found.tags:
            return None
        try:
            return None if self.store.has_files(str(found.source)) else str(found.source)
        except Exception as error:  # noqa: BLE001 (a rollback must work without the artifact store)
            log.warning("The files of version %s were not checked: %s", version, first_line(error))
            return None

    def create_model(self, tags: Mapping[str, str]) -> None:
        if self._model() is None:
            persist(lambda: self.store.client.create_registered_model(self.store.name), self._model)
        for key, value in tags.items() - self.tags().items():
            self.store.client.set_registered_model_tag(self.store.name, key, value)

    def register(
        self, source: str, run_id: str, tags: Mapping[str, str], model_id: str | None = None
    ) -> str:
        """That run's version with those tags. Creating one duplicates on retry, so look first."""
        tags = {**tags, "promotion.format": TAG_FORMAT}

        def create() -> ModelVersion:
            return self.store.client.create_model_version(
                self.store.name, source, run_id, tags, model_id=model_id
            )

        def find() -> ModelVersion | None:
            versions = self._search(f"run_id = '{run_id}'")
            return next((v for v in versions if tags.items() <= v.tags.items()), None)

        return str((find() or persist(create, find)).version)

    def tag(self, version: str, tags: Mapping[str, str | None]) -> None:
        """Set these tags, and delete those that are None."""
        client, name = self.store.client, self.store.name
        for key, value in tags.items():
            if value is None:
                client.delete_model_version_tag(name, version, key)
            else:
                client.set_model_version_tag(name, version, key, value)

    def model_description(self) -> str | None:
        """None if the model is not registered."""
        return (model.description or "") if (model := self._model()) else None

    def describe_model(self, text: str) -> None:
        self.store.client.update_registered_model(self.store.name, text)

    def describe(self, version: str, text: str) -> None:
        self.store.client.update_model_version(self.store.name, version, text)

    def mark_staging(self, versions: Sequence[str]) -> None:
        """Mark `versions` as staging, in place of those that an earlier round staged."""
        for old in self.tagged("stage", "staging"):
            if {"promotion.format", CHALLENGER_TAG} & old.tags.keys() and str(
                old.version
            ) not in versions:
                if old.current_stage == "Staging":
                    self._transition(str(old.version), "Archived")
                self.tag(str(old.version), {"stage": "archived"})
        wanted = {f"staging-{rank}": version for rank, version in enumerate(versions, 1)}
        self._drop_staging_aliases(lambda alias, _: alias not in wanted)
        for alias, version in wanted.items():
            self.tag(version, {"stage": "staging"})
            self._transition(version, "Staging")
            self.store.client.set_registered_model_alias(self.store.name, alias, version)

    def move(self, alias: str, version: str) -> None:
        """Put `version` in production: first the alias, then the stage that mirrors it."""
        self.store.client.set_registered_model_alias(self.store.name, alias, version)
        self._transition(version, "Production")
        for old in self.tagged("stage", "production"):
            if str(old.version) != version:
                self.tag(str(old.version), {"stage": "archived"})
        self.tag(version, {"stage": "production"})
        self._drop_staging_aliases(lambda _, target: target == version)

    def _drop_staging_aliases(self, unwanted: Callable[[str, str], bool]) -> None:
        for alias, target in self.aliases().items():
            if STAGING.fullmatch(alias) and unwanted(alias, target):
                self.store.client.delete_registered_model_alias(self.store.name, alias)

    def _transition(self, version: str, stage: str) -> None:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            persist(
                lambda: self.store.client.transition_model_version_stage(
                    self.store.name, version, stage, archive_existing_versions=stage == "Production"
                )
            )

    def _search(self, condition: str) -> list[ModelVersion]:
        query = f"name = '{self.store.name}' AND {condition}"
        search = self.store.client.search_model_versions
        return list(all_pages(lambda token: search(query, page_token=token)))

    def _model(self) -> RegisteredModel | None:
        return self._find(lambda: self.store.client.get_registered_model(self.store.name))

    def _find[T](self, fetch: Callable[[], T]) -> T | None:
        return if_exists(fetch) if self.store.exists else None


def _aliases(model: RegisteredModel | None) -> dict[str, str]:
    return {alias: str(version) for alias, version in model.aliases.items()} if model else {}
