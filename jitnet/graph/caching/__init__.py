"""The plan cache for models: what lets a second process run one without parsing or tracing it."""
