"""GGUF files, as far as they can be understood without torch or numpy: as a config, a tokenizer and tensors."""
