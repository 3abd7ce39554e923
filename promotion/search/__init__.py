"""Constraint Active Search and the choice of candidates. Arrays in, arrays out."""
