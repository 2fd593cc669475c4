"""The `serve` command, its settings, the supervisor, the workers and their logs."""
