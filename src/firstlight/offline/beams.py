"""`LLM.beam_search`'s parameters and results, in terms of an ordinary request's."""

from firstlight.exceptions import ValidationError
from firstlight.frontend.detokenizer import Detokenizer
from firstlight.frontend.frontend import Frontend
from firstlight.frontend.tokenizer import Tokenizer
from firstlight.outputs import BeamSearchOutput, BeamSearchSequence, RequestOutput
from firstlight.sampling_params import BeamSearchParams, SamplingParams


def as_sampling_params(params: BeamSearchParams, frontend: Frontend) -> SamplingParams:
    if not isinstance(params, BeamSearchParams):
        raise ValidationError(f"`params` must be BeamSearchParams, not {type(params).__name__}", param="params")
    wanted, limit = 2 * params.beam_width, frontend.info.options.max_logprobs
    return SamplingParams(
        n=params.beam_width,
        max_tokens=params.max_tokens,
        ignore_eos=params.ignore_eos,
        structured_outputs=params.structured_outputs,
        logprobs=wanted if limit == -1 else min(wanted, limit),
    )


def as_beams(result: RequestOutput, params: BeamSearchParams, tokenizer: Tokenizer | None) -> BeamSearchOutput:
    sequences = []
    for output in {tuple(each.token_ids): each for each in result.outputs}.values():
        tokens, text = result.prompt_token_ids + output.token_ids, None
        if tokenizer is not None:
            detokenizer = Detokenizer(tokenizer, (), skip_special=params.skip_special_tokens)
            text = "".join(map(detokenizer.push, tokens)) + detokenizer.flush()
        logprobs, total = output.logprobs or [], output.cumulative_logprob or 0.0
        reasons = output.finish_reason, output.stop_reason
        sequences.append(BeamSearchSequence(tokens, logprobs, total, text, *reasons, result.lora_request))
    return BeamSearchOutput(sequences)
