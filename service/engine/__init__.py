"""The registry of models, their queues, limits and metrics. No HTTP."""
