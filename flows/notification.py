"""Telling the team, through Prefect's notification blocks. A failure here changes no outcome."""

import logging
import threading
from contextvars import copy_context
from typing import Any

from promotion.config import Config
from promotion.registry.journal import Journal
from promotion.registry.store import Store
from promotion.rounds.notices import Notice, claim, unsent

log = logging.getLogger("promotion")

SECONDS = 45


def notify(config: Config) -> None:
    """Send the news that nobody has sent. If no block loads, it is left for the next run."""
    if config.notify:
        sender = threading.Thread(target=copy_context().run, args=(_send_all, config), daemon=True)
        sender.start()
        sender.join(SECONDS)
        if sender.is_alive():
            log.warning("Notifications took more than %d seconds, and were given up.", SECONDS)


def _send_all(config: Config) -> None:
    try:
        journal = Journal(Store.of(config))
        if notices := unsent(journal, config):
            from .temporary_server import prefect_server

            with prefect_server() as wait_until_up:
                wait_until_up()
                blocks = {slug: block for slug in config.notify if (block := _load(slug))}
            for notice in notices if blocks else ():
                if claim(journal, notice):
                    _send(blocks, notice)
    except Exception as error:  # noqa: BLE001
        _failed("Notifying", error)


def _load(slug: str) -> Any:
    import prefect.blocks.notifications  # noqa: F401 (registers the block types)
    from prefect.blocks.core import Block

    try:
        return Block.load(slug)
    except Exception as error:  # noqa: BLE001
        return _failed(f'Loading the block "{slug}", which is written TYPE/NAME,', error)


def _send(blocks: dict[str, Any], notice: Notice) -> None:
    for slug, block in blocks.items():
        try:
            with block.raise_on_failure():
                # Chat services read <…> as a mention or a link, and a reason may quote users' data.
                block.notify(notice.body.replace("<", "‹").replace(">", "›"), notice.subject)
        except Exception as error:  # noqa: BLE001
            _failed(f'Sending to "{slug}"', error)


def _failed(what: str, error: Exception) -> None:
    # The error's own text is left out, since a webhook's address is its password.
    log.warning("%s failed with %s.", what, type(error).__name__)
