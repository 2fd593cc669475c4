"""Fine-tuning Chronos-Bolt."""
