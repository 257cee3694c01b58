"""`firstlight.lora.request`, where vLLM's scripts look for `LoRARequest`."""
