"""Evidence from traffic, and the decision it supports. Arrays in, arrays out."""
