"""The real stack: on loopback without Docker, or in containers."""
