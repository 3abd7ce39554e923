"""Production in the registry: checking that it is as the journal has it, and making it so."""

from promotion.errors import InputError, RegistryError
from promotion.lifecycle.phases import Action, Phase, Step
from promotion.lifecycle.records import Decided, RolledBack, WatchEnded
from promotion.lifecycle.state import Round
from promotion.lifecycle.tenures import tenures
from promotion.registry.evidence import save_assessment, save_evidence
from promotion.registry.journal import Journal
from promotion.registry.runs import Runs
from promotion.registry.versions import Versions
from promotion.rounds.approval import signed


def overtaken(journal: Journal, round: Round) -> Step | None:
    """The step that ends a round or a watch whose production model someone else has replaced."""
    serving = Versions(journal.store).production(round.opened.alias).version
    if round.phase is Phase.WATCH and not journal.state.moving:
        ended = Step(Action.END_WATCH, "Someone else moved production.", void=True)
        return None if serving == round.winner else ended
    # A promotion that is being carried out may have moved the alias already.
    if serving == round.opened.production or (round.winner and serving == round.winner):
        return None
    place = f"to version {serving}" if serving else "out of the registry"
    reason = f"Someone else moved production {place} during the round, so its evidence is void."
    return Step(Action.KEEP, reason, void=True)


def withdrawn(journal: Journal, round: Round) -> Step | None:
    """The step that ends a round whose promotion was decided, and can no longer be made."""
    step = overtaken(journal, round)
    if not step and Versions(journal.store).get(str(round.winner)) is None:
        return Step(Action.KEEP, f"Version {round.winner} was deleted before it could be promoted.")
    return step


def vanished(journal: Journal, alias: str, production: str | None) -> str | None:
    """What to say if a version was put under the alias, and now nothing is."""
    state = journal.state
    if production or state.moving or not state.destination or state.destination.alias != alias:
        return None
    return (
        f'Version {state.destination.version} of "{journal.store.name}" was put in production, but '
        "it, its alias or the registered model has been deleted, so nothing is in production; "
        "run `promotion rollback --to VERSION`, or `promotion promote --again` for a new model"
    )


def require_files(journal: Journal, version: str | None, remedy: str) -> None:
    if version and (source := Versions(journal.store).lost_files(version)):
        raise RegistryError(
            f'the files of version {version} of "{journal.store.name}" are gone from {source}; '
            f"restore them, or {remedy}"
        )


def carry_out(journal: Journal) -> None:
    """Move the alias to where the journal says."""
    state, versions = journal.state, Versions(journal.store)
    # Alias writes are last-wins, and a rollback may have pre-empted us since we last looked.
    # So after each move, reread the journal and restore its latest intent.
    made = len(state.moves) - state.moving
    while made < len(state.moves) and state.destination:
        made = len(state.moves)
        versions.move(*state.destination)
        journal.read()
    journal.require_lease()


def keep_evidence(journal: Journal, round: Round, step: Step) -> None:
    if step.assessment:
        save_assessment(Runs(journal.store), round.opened.run_id, step.assessment)
    if step.evidence:
        save_evidence(Runs(journal.store), round.opened.run_id, *step.evidence)


def going_back(versions: Versions, round: Round, step: Step) -> RolledBack | WatchEnded:
    """The rollback that a step calls for; or the watch's end, if the version to restore is gone."""
    source, target = round.winner or round.opened.production, str(step.winner)
    if not step.routing or (versions.get(target) and not versions.lost_files(target)):
        alias = round.opened.alias
        return RolledBack(alias=alias, source=source, target=target, reason=step.reason)
    why = f"Version {source} {step.routing.pulled[1]}, but version {target} is gone"
    reason = f"{why}, so production stays; run `promotion rollback --to VERSION`."
    return WatchEnded(round=round.id, reason=reason, failed=True)


def is_repair(journal: Journal, alias: str, to: str | None) -> bool:
    """Whether the alias and the stage disagree, and `to` is the version that should be serving.

    A repair undoes no promotion and ends no round or watch, so the journal does not record it.
    """
    state, versions = journal.state, Versions(journal.store)
    production = versions.production(alias)
    if not to or state.moving or not production.conflict:
        return False
    return to == production.version or ((alias, to) == state.destination and bool(versions.get(to)))


def rollback_to_make(
    journal: Journal, alias: str, to: str | None, by: str = "", why: str = ""
) -> RolledBack | None:
    """The move to version `to`, or else back from production. None if it has been made."""
    state, versions = journal.state, Versions(journal.store)
    production = versions.production(alias)
    if state.moving and state.destination:
        current: str | None = state.destination.version
    else:
        current = production.version if to else production.agreed()

    if to is None:
        moves = (m for m in reversed(state.moves) if isinstance(m, Decided) or not m.is_repair)
        if isinstance(last := next(moves, None), RolledBack) and last.target == current:
            if not (last.source and last.goes_forward):
                return None
            to = last.source
        elif round := state.that_promoted(current):
            to = round.opened.production
    elif to == current:
        return None
    if to is None:
        known = (
            f"no version is known to have served before {current}"
            if current
            else "nothing is in production"
        )
        raise InputError(f'cannot roll back "{journal.store.name}": {known}; pass --to VERSION')
    if versions.get(to) is None:
        raise InputError(
            f'"{journal.store.name}" has no version {to}; pass --to with one that it has'
        )
    require_files(journal, to, "pass --to with another version")
    move = RolledBack(alias=alias, source=current, target=to, reason="", by=by, why=why)
    served = any(tenure.version == to for tenure in tenures(state, current))
    verb = "rolled back" if served and not move.goes_forward else "moved"
    origin = f" from version {current}" if current else ""
    reason = f"Production was {verb}{origin} to version {to}{signed(by, why)}."
    reviews = (round.review for round in state.rounds.values() if round.review)
    if refusal := next((r for r in reviews if r.version == to and not r.approved), None):
        reason += f" That overrules its rejection by {refusal.by}."
    return move.but(reason=reason)
