"""Both papers' experiments, run with the product's own code. See docs/papers.md."""

import os

from harness.environment import isolate

isolate(os.environ)
