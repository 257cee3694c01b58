"""Protocols that say what chat completions say, in other words: OpenAI's Responses and Anthropic's Messages."""
