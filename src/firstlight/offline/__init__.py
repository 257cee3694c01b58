"""What `LLM`, `AsyncLLM` and `LLMEngine` are made of."""
