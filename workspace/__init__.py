"""Settings, the local servers, the checkpoint store and the MLflow mirror."""
