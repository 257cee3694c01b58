"""From the arguments of one Python request to a generation that is ready to submit."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from firstlight.exceptions import ValidationError
from firstlight.frontend.frontend import Frontend
from firstlight.frontend.generation import Generation, Handling
from firstlight.frontend.prompts import Prompt, Tokenization
from firstlight.log import quote
from firstlight.lora.request import LoRARequest
from firstlight.sampling_params import SamplingParams

Read = Callable[[Tokenization], Prompt]
Prepare = Callable[[Prompt, SamplingParams, Handling], Generation]
_TOKENIZATION_KEYS = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")


def tokenization(given: Mapping[str, Any] | None, *, add_special_tokens: bool) -> Tokenization:
    for key in (given or {}).keys() - set(_TOKENIZATION_KEYS):
        raise ValidationError(
            f"{quote(key)} in `tokenization_kwargs` is not supported",
            param="tokenization_kwargs",
            note=f"it may have {', '.join(_TOKENIZATION_KEYS)}",
        )
    return replace(Tokenization(add_special_tokens), **(given or {}))


def prepare_generation(
    frontend: Frontend,
    read: Read,
    how: Tokenization,
    params: SamplingParams,
    priority: int,
    lora_request: LoRARequest | None,
    prepare: Prepare | None = None,
) -> Generation:
    """`prepare` stands in for the frontend's own, as for a beam search."""
    if not isinstance(params, SamplingParams):
        raise ValidationError(f"`sampling_params` must be SamplingParams, not {quote(params)}")
    handling = Handling(priority, adapter=frontend.adapters.get(lora_request))
    prompt = read(replace(how, max_tokens=params.max_tokens))
    generation = (prepare or frontend.prepare)(prompt, params.clone(), handling)
    generation.lora_request = lora_request
    return generation
