"""Speed and traffic, each measured against a peer in the same run. See docs/benchmarks.md."""

import os

from harness.environment import isolate

isolate(os.environ)
