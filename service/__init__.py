"""The HTTP service."""

import os

# Arrow's allocator reserves 1 GiB at a time, which would use up a limit such as `ulimit -d`.
os.environ.setdefault("MIMALLOC_ARENA_RESERVE", "128MiB")
