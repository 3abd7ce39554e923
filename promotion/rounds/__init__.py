"""Rounds. `machine.py` moves them; the other modules each answer one question that it asks."""
