"""`firstlight bench`: a load generator for any server, and timings of `LLM`."""
