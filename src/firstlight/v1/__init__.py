"""vLLM's import paths. Nothing is implemented here."""
