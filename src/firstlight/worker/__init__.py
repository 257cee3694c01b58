"""Carries out a `Plan`: `runner` makes one flat batch of it, and `sampler` makes tokens of the logits."""
