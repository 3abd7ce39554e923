"""A round's phases, the journal's records, and the state that they add up to. No I/O."""
