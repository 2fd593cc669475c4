"""The operators around a trained forecaster: seasons, guides, covariates and bands."""
