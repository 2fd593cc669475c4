"""The `serve` and `watch` commands, the processes, their connections and their logs."""
