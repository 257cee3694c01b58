"""The routes that transcribe and translate recordings."""
