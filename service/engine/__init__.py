"""The scheduler and the registry of models. No HTTP."""
