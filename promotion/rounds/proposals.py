"""When a column that was added to a rolling table is proposed as an input of the model.

A proposal is a round of its own. It follows a refresh, on the same rows, and compares candidates
that take the column with the candidate that the refresh tested. Its winner needs approval, and
gives way to the next refresh.
"""

from promotion.lifecycle.state import Round, State

# A proposal that nobody answered is repeated once the column's history has grown by this factor.
HISTORY_GROWTH_FACTOR = 2


def find_columns_to_propose(state: State, last: Round, production: str | None) -> dict[str, int]:
    """Return the columns to propose after the round `last`, each with its rows of history."""
    record = last.opened.rolling
    if not (record and record.refresh and last.winner and last.winner == production):
        return {}
    columns = dict(record.learnable_columns)
    for past in state.rounds.values():
        if not (past.opened.rolling and past.judged):
            continue
        is_refused = past.chosen is not None and past.chosen in state.refused
        for name, row_count in past.opened.rolling.proposed_columns.items():
            if is_refused or columns.get(name, 0) < HISTORY_GROWTH_FACTOR * row_count:
                columns.pop(name, None)
    return {} if last.challenged else columns
