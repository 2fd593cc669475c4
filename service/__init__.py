"""The HTTP service."""

import os

# Arrow's own allocator reserves 1 GiB, and keeps what a large table took from everything else.
os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
os.environ.setdefault("MIMALLOC_ARENA_RESERVE", "32MiB")
