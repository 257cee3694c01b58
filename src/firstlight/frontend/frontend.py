"""The one path from a request to its outputs, for `LLM` and the server alike."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from firstlight.config.host import give_back_freed_memory
from firstlight.engine.replicas import Replicas
from firstlight.exceptions import ValidationError
from firstlight.frontend.adapters import AdapterCache
from firstlight.frontend.beams import BeamGeneration, BeamSearch, check_beam_search
from firstlight.frontend.generation import Choice, Generation, Handling, Output
from firstlight.frontend.grammars import Grammars
from firstlight.frontend.jobs import JobMaker
from firstlight.frontend.model_info import ModelInfo
from firstlight.frontend.pooling import Pooler
from firstlight.frontend.prompts import Prompt, PromptReader
from firstlight.log import format_bytes, logger
from firstlight.plan import Update
from firstlight.readers import read_field
from firstlight.sampling_params import LENGTH_PENALTY, SamplingParams

OutputListener = Callable[[Choice, Output], None]
_PLAIN = Handling()


class Frontend:
    def __init__(self, info: ModelInfo, engine: Replicas) -> None:
        """Returns when the model has generated a token. The caller closes `engine`, also if this raises."""
        self.info = info
        self.engine = engine
        self.tokenizer = tokenizer = info.tokenizer
        vocabulary = tokenizer.vocabulary if tokenizer else None
        seats = engine.claim_seats(info.sources)
        config = info.model.engine_config(vocabulary, info.eos_token_ids, self._on_download, seats)
        self.config = config
        self.adapters = AdapterCache(info, config.adapters)
        info.fetch_tokenizer(self._on_download)
        engine.startup.enter("checking")
        self.prompts = PromptReader(info, config)
        self.grammars = Grammars(config, info.grammar_settings)
        self._jobs = JobMaker(info, config, self.prompts, self.grammars, engine.new_id)
        self._pooler = Pooler(info, config, self.prompts, self._jobs) if info.model.pooling else None
        logger.info(
            "loading %s: %s of %s weights, %s",
            info.options.model,
            format_bytes(config.memory.weight_bytes),
            config.weights.describe(config.dtype),
            config.memory.describe(),
        )
        give_back_freed_memory()
        engine.start(config)

    def announce(self) -> None:
        """Ends the start, once the way in is open too."""
        startup = self.engine.startup
        startup.enter("ready")
        logger.info(
            "ready in %.1f s, with %s (%s)", startup.elapsed_s, self.engine.describe(), startup.describe_times()
        )

    def prepare(self, prompt: Prompt, params: SamplingParams, handling: Handling = _PLAIN) -> Generation:
        """Checks the request. Nothing runs until it is submitted."""
        jobs = self._jobs.make(prompt, params, handling)
        return Generation(prompt, params, jobs, self.tokenizer, handling.markers)

    def prepare_beams(
        self, prompt: Prompt, params: SamplingParams, handling: Handling = _PLAIN, length_penalty: float | None = None
    ) -> Generation:
        """As `prepare`, for the best `n` outputs that a beam search of that width finds."""
        config = self.config
        check_beam_search(params, config)
        penalty = read_field("length_penalty", LENGTH_PENALTY, 1.0 if length_penalty is None else length_penalty)
        jobs = self._jobs.make(prompt, params, handling)
        generation = BeamGeneration(prompt, params, jobs, self.tokenizer, handling.markers)
        num_token_ids = min(config.vocabulary.size, config.spec.vocab_size)
        generation.search = BeamSearch(self.engine, jobs[0], params.n, penalty, num_token_ids)
        return generation

    def require_pooler(self, task: str | None = None) -> Pooler:
        """Refuses a model that cannot do the task or, without one, any pooling."""
        if self._pooler is None:
            hint = "serve an embedding model or a classifier, or start with `--convert embed`"
            raise ValidationError("this model generates text, and does not embed or classify", param="model", hint=hint)
        self._pooler.check_task(task)
        return self._pooler

    def submit(self, generations: Sequence[Generation], listener: OutputListener) -> None:
        """`listener` is called on another thread with each addition, up to a choice's finish reason."""
        plain = []
        for generation in generations:
            if isinstance(generation, BeamGeneration):
                generation.replica = generation.search.start(partial(self._on_beams, generation, listener))
            else:
                plain.append(generation)
        replicas = self.engine.submit(
            [(choice.job, partial(self._on_update, choice, listener)) for choice in generation.choices]
            for generation in plain
        )
        for generation, replica in zip(plain, replicas, strict=True):
            generation.replica = replica

    def abort(self, generations: Collection[Generation]) -> None:
        for generation in generations:
            if isinstance(generation, BeamGeneration):
                generation.search.cancel()
        self.engine.abort(choice.job.id for generation in generations for choice in generation.choices)

    def _on_download(self, done_bytes: int, total_bytes: int) -> None:
        self.engine.check_import()
        self.engine.startup.advance("downloading", done_bytes, total_bytes)

    def _on_beams(self, generation: Generation, listener: OutputListener, updates: list[Update]) -> None:
        for choice, update in zip(generation.choices, updates, strict=True):
            listener(choice, choice.apply(update))

    def _on_update(self, choice: Choice, listener: OutputListener, update: Update) -> None:
        delta = choice.apply(update)
        if delta.finish_reason and not update.finish_reason:  # the engine cannot see stop strings
            self.engine.abort([choice.job.id])
        listener(choice, delta)
