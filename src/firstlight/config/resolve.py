"""From options to an `EngineConfig`. The cheap checks come first, and the weights' download last."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec import structs

from firstlight.config.adapters import AdapterLimits, cannot_adapt
from firstlight.config.context import for_whole_texts, settle_context
from firstlight.config.cpu_seats import cpu_seats
from firstlight.config.engine_config import EngineConfig, Speculation, Vocabulary
from firstlight.config.families import find_family
from firstlight.config.families.pooled import pooled_family
from firstlight.config.gguf.model import GgufModel
from firstlight.config.kv_dtype import settle_kv_dtype
from firstlight.config.memory_plan import LOGIT_ROWS, MemoryPlan
from firstlight.config.memory_planner import plan_memory, warn_of_shortfalls
from firstlight.config.model_config import read_model_config
from firstlight.config.options import EngineOptions
from firstlight.config.parallel import Place, Seat
from firstlight.config.pooling import read_pooling
from firstlight.config.quantization import Quantization, read_quantization, settle_products
from firstlight.config.seat_memory import Occupant, occupants_of
from firstlight.config.sharding import Share
from firstlight.config.source import OnDownload, Source
from firstlight.config.spec import HOSTED_CLASS, EncoderSpec, ModelSpec
from firstlight.config.speculation import SpeculationSettings, bytes_of_draft, check_draft, naming_the_draft
from firstlight.config.split_checks import cannot_split, check_split, warn_of_detours
from firstlight.config.text_files import read_json
from firstlight.config.weight_bytes import CountedBytes, EstimatedBytes
from firstlight.config.weights import Weights, check_has_encoder, find_weights, settle_tie
from firstlight.exceptions import ModelError, OptionError
from firstlight.log import logger, quote


class Model:
    """A model that has been found, and whose config has been understood."""

    def __init__(self, options: EngineOptions, config: Mapping[str, Any] | None = None) -> None:
        """`config` stands in for config.json."""
        self._options = options
        self._speculation = SpeculationSettings.of(options)
        self.source = Source(options.model, options.revision, options)
        self._gguf = gguf = None if config else GgufModel.find(self.source, options)
        stored = config or (gguf.config if gguf else _read_config(self.source))
        self.config = read_model_config(stored, options.hf_overrides or {})
        self.pooling = pooling = read_pooling(self.config, self.source, options)
        if pooling is None:
            architecture, self.family = find_family(self.config, self.source, options)
        else:
            architecture = pooling.architecture
            self.family = pooled_family(architecture, self.config, pooling.spec)
        if self.family.model_class == HOSTED_CLASS and options.split.num_ranks > 1:
            raise cannot_split(architecture, options.split, "it is served by transformers' modules")
        spec = self.family.read_spec(self.config)
        if spec.is_bidirectional and options.split.num_ranks > 1:
            raise cannot_split(architecture, options.split, "it is an encoder")
        encoder = self._read_encoder()
        self.spec = structs.replace(
            spec, encoder=encoder, architecture=architecture, model_class=self.family.model_class
        )
        self.quantization = (
            gguf.quantization if gguf else read_quantization(self.config, self.source.folder, options.quantization)
        )
        if options.enable_lora:
            _check_takes_adapters(self.spec, options)
        if options.split.num_ranks > 1:
            check_split(self.spec, options.split, self.quantization)
        if self.config.values.get("vision_config") and not encoder and not options.asks_for_text_only:
            logger.warning("the vision tower is not loaded, so only text is served; `--language-model-only` hides this")

    def rename(self, name: str) -> str | None:
        """A checkpoint tensor's name in the model, or None if it is not loaded."""
        return self.family.rename(name, self.spec)

    def engine_config(
        self,
        vocabulary: Vocabulary | None,
        more_eos: Iterable[int],
        on_download: OnDownload | None = None,
        seats: Sequence[Seat] = (),
    ) -> EngineConfig:
        """`seats` are those of every replica, one replica after another. The plan fits them all."""
        options, spec = self._options, self.spec
        dtype = self._dtype()
        vocabulary = vocabulary or Vocabulary(spec.vocab_size)
        eos = tuple(token for token in dict.fromkeys((*vocabulary.eos_token_ids, *more_eos)) if token < spec.vocab_size)
        context = settle_context(options, spec, self.pooling, vocabulary.max_length)
        if spec.is_bidirectional:
            options = for_whole_texts(options, context)
        seats = seats or cpu_seats(options.split.num_ranks)
        kv_dtype = settle_kv_dtype(options, spec, on_gpu=seats[0].gpu is not None)
        quantization = self._settle_products(on_gpu=seats[0].gpu is not None)
        shares = [Share.at(Place(options.split, rank), quantization) for rank in range(options.split.num_ranks)]
        speculation = self._settle_speculation(context, seats[options.split.leader], on_download)
        draft_bytes = bytes_of_draft(speculation.draft) if speculation and speculation.draft else 0

        def plan(spec: ModelSpec, sizes: EstimatedBytes | CountedBytes) -> tuple[MemoryPlan, list[Occupant]]:
            occupants = occupants_of(seats, shares, sizes, draft_bytes)
            return plan_memory(spec, options, context=context, kv_dtype=kv_dtype, occupants=occupants), occupants

        weights = Weights(None, quantization)
        memory_plan, occupants = plan(spec, self._expected_bytes(weights, dtype))  # so that a misfit costs no download
        if options.load_format != "dummy":
            spec, weights = self._find_weights(quantization, on_download)
            memory_plan, occupants = plan(spec, CountedBytes(spec, weights, dtype))
        warn_of_detours(spec, shares[0])
        warn_of_shortfalls(memory_plan, options, context, occupants)
        return EngineConfig(
            spec=spec,
            weights=weights,
            memory=memory_plan,
            dtype=dtype,
            kv_dtype=kv_dtype,
            vocabulary=structs.replace(vocabulary, eos_token_ids=eos),
            seats=tuple(seats[: options.split.num_ranks]),
            max_num_seqs=_most_sequences(memory_plan.max_num_seqs, options),
            max_num_batched_tokens=options.max_num_batched_tokens,
            enable_prefix_caching=options.enable_prefix_caching,
            enforce_eager=options.enforce_eager or spec.is_hosted,
            async_scheduling=options.async_scheduling,
            logprobs_mode=options.logprobs_mode,
            strict_kernels=options.strict_kernels,
            stall_timeout_s=options.stall_timeout,
            place=Place(options.split, options.split.leader),
            num_scheduler_steps=options.num_scheduler_steps,
            speculation=speculation,
            adapters=_adapter_limits(options, dtype) if options.enable_lora else None,
            logits_processors=tuple(options.logits_processors or ()),
            names=(options.model, options.tokenizer or options.model),
        )

    def _expected_bytes(self, unread: Weights, dtype: str) -> EstimatedBytes | CountedBytes:
        if self._gguf is None:
            return EstimatedBytes(self.spec, unread, dtype, random=self._options.load_format == "dummy")
        described = self._gguf.describe_weights(unread.quantization, self.rename)  # its header is at hand already
        return CountedBytes(self.spec, described, dtype)

    def _find_weights(
        self, quantization: Quantization | None, on_download: OnDownload | None
    ) -> tuple[ModelSpec, Weights]:
        """And the spec, whose embeddings they may show not to be tied."""
        find = self._gguf.find_weights if self._gguf else partial(find_weights, self.source)
        weights = find(quantization, self.rename, on_download)
        assert weights.tensors is not None
        check_has_encoder(self.spec.encoder, weights.tensors)
        is_tied = self.spec.tied_embeddings and settle_tie(weights.tensors, self.spec.embedding_name)
        return structs.replace(self.spec, tied_embeddings=is_tied), weights

    def _settle_products(self, *, on_gpu: bool) -> Quantization | None:
        if self._gguf:
            return self._gguf.settle_products(on_gpu=on_gpu)
        return settle_products(self.quantization, self._options.integer_products, on_gpu=on_gpu)

    def _settle_speculation(self, context: int, seat: Seat, on_download: OnDownload | None) -> Speculation | None:
        if (settings := self._speculation) is None:
            return None
        with naming_the_draft():
            if (draft_options := settings.draft_options()) is None:
                return settings.settle(None)
            model = Model(draft_options)
        check_draft(model.spec, self.spec, seat)
        with naming_the_draft():
            draft = model.engine_config(None, (), on_download, [seat])
        return settings.settle(settings.fit_draft(draft, context))

    def _read_encoder(self) -> EncoderSpec | None:
        """None also if the options allow no medium that it takes."""
        options, read = self._options, self.family.read_encoder
        is_unwanted = "vision_config" in self.config.values and options.asks_for_text_only
        if read is None or options.language_model_only or is_unwanted:  # so its settings cannot stop the start
            return None
        encoder = read(self.config, self.source, options)
        return encoder if encoder and options.allows_any(encoder.kinds) else None

    def _dtype(self) -> str:
        if self._options.dtype != "auto":
            return self._options.dtype
        if self.config.dtype in ("bfloat16", "float16"):
            return str(self.config.dtype)
        if self.spec.is_bidirectional:  # close scores keep their order better, and such weights are small
            return "float16"
        logger.info("holding the weights as bfloat16; `--dtype float32` keeps a float32 checkpoint exact")
        return "bfloat16"


def _read_config(source: Source) -> dict[str, Any]:
    if not (path := source.folder / "config.json").exists():
        raise ModelError(
            f"{quote(source.name)} has no config.json",
            hint="pass a GGUF file, or a model in the Hugging Face format: config.json, safetensors and tokenizer.json",
            kind="model-path-not-found",
        )
    return read_json(path)


def _most_sequences(planned: int, options: EngineOptions) -> int:
    """A logits processor must see all of a step's rows at once, or it would lose its requests in between."""
    if not options.logits_processors or planned <= LOGIT_ROWS:
        return planned
    logger.info("with logits processors, at most %d sequences run at once", LOGIT_ROWS)
    return LOGIT_ROWS


def _check_takes_adapters(spec: ModelSpec, options: EngineOptions) -> None:
    if spec.is_hosted:
        raise cannot_adapt(spec, "it is served by transformers' modules")
    if spec.encoder and spec.encoder.is_attended_to:
        raise cannot_adapt(spec, "its decoder attends to an encoder")
    if options.max_cpu_loras is not None and options.max_cpu_loras < options.max_loras:
        raise OptionError(
            f"`--max-cpu-loras` is {options.max_cpu_loras}, which is less than `--max-loras`, {options.max_loras}",
            hint="raise it, or leave it out",
        )


def _adapter_limits(options: EngineOptions, dtype: str) -> AdapterLimits:
    num_kept = options.max_cpu_loras or options.max_loras
    dtype = dtype if options.lora_dtype == "auto" else options.lora_dtype
    return AdapterLimits(options.max_loras, options.max_lora_rank, num_kept, dtype)


def sample_engine_config(seats: Sequence[Seat] = ()) -> EngineConfig:
    """For self-testing the kernels when no model is named: a small Llama's shapes."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    values = {"model_type": "llama", "dtype": "bfloat16", "num_hidden_layers": 1, "vocab_size": 1024} | sizes
    options = EngineOptions(model=os.sep, load_format="dummy")
    return Model(options, values).engine_config(None, (), seats=seats)
