"""Fine-tuning Chronos-Bolt and Chronos-2."""
