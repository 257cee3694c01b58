"""How a Python caller names a LoRA adapter."""

from dataclasses import dataclass

from firstlight.exceptions import ValidationError
from firstlight.log import quote
from firstlight.readers import Boolean, Integer, Text


@dataclass(frozen=True)
class LoRARequest:
    """`lora_path` is a folder that PEFT wrote, or a hub id. With `load_inplace`, changes to its files take effect."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None
    load_inplace: bool = False

    def __post_init__(self) -> None:
        readers = {"lora_name": Text(), "lora_int_id": Integer(1), "lora_path": Text(), "load_inplace": Boolean()}
        for name, reader in readers.items():
            given = getattr(self, name)
            try:
                object.__setattr__(self, name, reader.read(given))
            except ValueError:
                raise ValidationError(f"`{name}` must be {reader.expects}, not {quote(given)}", param=name) from None

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path
