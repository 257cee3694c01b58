"""Guesses at a sequence's next tokens, which one pass of the model checks together."""
