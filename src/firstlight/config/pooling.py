"""Decides whether a model embeds or classifies in place of generating, and how."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from firstlight.config.families.bert import ENCODERS
from firstlight.config.families.pooled import check_can_pool, decoder_behind
from firstlight.config.model_config import COUNT, ModelConfig
from firstlight.config.options import EngineOptions
from firstlight.config.sentence_transformers import Recipe, has_pooling_module, read_recipe
from firstlight.config.source import Source
from firstlight.config.spec import PoolingMode, PoolingSpec
from firstlight.config.speculation import SpeculationSettings
from firstlight.exceptions import ModelError, OptionError
from firstlight.log import quote
from firstlight.readers import Boolean, Integer, JsonObject, ListOf, Number, OneOf, Reader, Text

Task = Literal["embed", "classify"]
Activation = Literal["normalize", "softmax", "sigmoid", "identity"]

_CLASSIFIER = "ForSequenceClassification"
_MODES: dict[str, PoolingMode] = {"cls": "first", "mean": "mean", "max": "max", "lasttoken": "last"}
_TYPES = OneOf(CLS="cls", MEAN="mean", MAX="max", LAST="lasttoken")
_SETTINGS: dict[str, Reader] = {
    "task": OneOf("embed", "classify"),
    "pooling_type": _TYPES,
    "seq_pooling_type": _TYPES,
    "use_activation": Boolean(),
    "normalize": Boolean(),  # the same, in older recipes
    "dimensions": COUNT,
    "logit_mean": Number(),
    "logit_sigma": Number(0, above=True),
}
_BY_PROBLEM: dict[str, Activation] = {"regression": "identity", "multi_label_classification": "sigmoid"}
_BY_CLASS: dict[str, Activation] = {"Identity": "identity", "Sigmoid": "sigmoid", "Softmax": "softmax"}


@dataclass(frozen=True)
class Pooling:
    """What the front knows of it. The engine needs only `spec`."""

    architecture: str
    task: Task
    spec: PoolingSpec
    activation: Activation
    use_activation: bool  # unless a request says otherwise
    max_length: int | None
    lower_case: bool
    labels: tuple[str, ...] = ()
    logit_mean: float = 0.0
    logit_sigma: float = 1.0
    dimensions: int | None = None  # unless a request says otherwise
    allowed_dimensions: range | tuple[int, ...] = ()  # those that it was trained to be cut to


def read_pooling(config: ModelConfig, source: Source, options: EngineOptions) -> Pooling | None:
    """None for a model that is to generate."""
    settings = _read_settings(options)
    architecture = config.architectures[0]
    bare = architecture.removesuffix("ForCausalLM") + "Model"
    if bare in ENCODERS and "architectures" not in config.values:
        architecture = bare
    if (task := _choose_task(architecture, source, options, settings.get("task"))) is None:
        if settings:
            raise OptionError("`--pooler-config` is set, and the model generates", hint="add `--runner pooling`")
        return None
    check_can_pool(architecture)
    _refuse_options(options)
    recipe = read_recipe(source)
    mode = _choose_mode(architecture, settings.get("seq_pooling_type") or settings.get("pooling_type"), recipe)
    activates = settings.get("use_activation", settings.get("normalize"))
    new = partial(Pooling, architecture, task, max_length=recipe.max_length, lower_case=recipe.lower_case)
    _refuse_settings(settings, task, ("logit_mean", "logit_sigma") if task == "embed" else ("dimensions",))
    if task == "embed":
        allowed = _allowed_dimensions(config)
        if (dimensions := settings.get("dimensions")) and (problem := dimensions_problem(dimensions, allowed)):
            raise OptionError(f"in `--pooler-config`, {problem[0]}", hint=problem[1])
        if activates is None:
            activates = recipe.normalizes or not recipe.modes
        return new(PoolingSpec(mode), "normalize", activates, dimensions=dimensions, allowed_dimensions=allowed)
    labels = _read_labels(architecture, config)
    spec, activation = PoolingSpec(mode, len(labels)), _choose_activation(config, recipe, len(labels))
    mean, sigma = settings.get("logit_mean", 0.0), settings.get("logit_sigma", 1.0)
    return new(spec, activation, activates is not False, labels=labels, logit_mean=mean, logit_sigma=sigma)


def dimensions_problem(dimensions: int, allowed: range | tuple[int, ...]) -> tuple[str, str] | None:
    """Why embeddings cannot be cut to this length, and what to do."""
    if dimensions in allowed:
        return None
    if isinstance(allowed, range):
        return f"`dimensions` is {dimensions}, and the model's embeddings have {allowed[-1]}", "ask for no more"
    hint = "if it was trained to be cut short (Matryoshka), start with `--hf-overrides '{\"is_matryoshka\": true}'`"
    sizes = ", ".join(map(str, allowed))
    return f"`dimensions` is {dimensions}, and the model allows only {sizes}", hint if len(allowed) == 1 else "pick one"


def _read_settings(options: EngineOptions) -> dict[str, Any]:
    given, read = (options.override_pooler_config or {}) | (options.pooler_config or {}), {}
    for key, value in given.items():
        if value is None or (value is False and key not in _SETTINGS):
            continue
        if key not in _SETTINGS:
            raise OptionError(f"`--pooler-config` cannot set {quote(key)}", note=f"it can set {', '.join(_SETTINGS)}")
        try:
            read[key] = _SETTINGS[key].read(value)
        except ValueError:
            expects = _SETTINGS[key].expects
            raise OptionError(f"`{key}` in `--pooler-config` must be {expects}, not {quote(value)}") from None
    return read


def _refuse_options(options: EngineOptions) -> None:
    asked = {
        "--model-impl transformers": options.model_impl == "transformers",
        "--enable-lora": options.enable_lora,
        "--speculative-config": SpeculationSettings.of(options),
        "--logits-processors": options.logits_processors,
    }
    if flag := next((flag for flag, value in asked.items() if value), None):
        raise OptionError(f"`{flag}` is not supported for a model that embeds or classifies", hint="leave it out")


def _refuse_settings(settings: dict[str, Any], task: Task, keys: tuple[str, ...]) -> None:
    for key in settings.keys() & keys:
        raise OptionError(f"`{key}` in `--pooler-config` is not for a model that is to {task}", hint="leave it out")


def _choose_task(architecture: str, source: Source, options: EngineOptions, in_settings: str | None) -> Task | None:
    given = {"--runner": options.runner, "--convert": options.convert, "--task": options.task}
    said = {flag: word for flag, word in given.items() if word not in ("auto", "none")}
    said |= {"--pooler-config": in_settings} if in_settings else {}
    words, flags = set(said.values()), " and ".join(f"`{flag} {word}`" for flag, word in said.items())
    if {"embed", "classify"} <= words or ("generate" in words and len(words) > 1):
        raise OptionError(f"{flags} contradict each other", hint="keep one")
    classifies = architecture.endswith(_CLASSIFIER)
    is_bare = architecture.endswith("Model") and decoder_behind(architecture) is not None
    must_pool = classifies or is_bare or architecture in ENCODERS
    if "generate" in words and must_pool:
        raise OptionError(f"{quote(architecture)} cannot generate text, as {flags} asks", hint="leave that out")
    if "generate" in words or not (words or must_pool or has_pooling_module(source)):
        return None
    return "classify" if "classify" in words or (classifies and "embed" not in words) else "embed"


def _choose_mode(architecture: str, asked: str | None, recipe: Recipe) -> PoolingMode:
    is_encoder = architecture in ENCODERS
    names = [asked] if asked else recipe.modes or ["cls" if is_encoder else "lasttoken"]
    known = list(_MODES) if is_encoder else ["lasttoken"]
    if len(names) > 1 or names[0] not in known:
        raise ModelError(
            f"pooling by {quote(' and '.join(names))} is not supported for {quote(architecture)}",
            note="an encoder pools by one of CLS, MEAN, MAX and LAST, and a decoder by LAST",
            hint="`--pooler-config '{\"pooling_type\": ...}'` picks another, but a model is good only with its own",
        )
    return _MODES[names[0]]


def _allowed_dimensions(config: ModelConfig) -> range | tuple[int, ...]:
    width = config.get("hidden_size", COUNT)
    listed = config.get("matryoshka_dimensions", ListOf(Integer(1, width)), [])
    if not listed and config.get("is_matryoshka", Boolean(), False):
        return range(1, width + 1)
    return tuple(sorted({*listed, width}))


def _read_labels(architecture: str, config: ModelConfig) -> tuple[str, ...]:
    if config.values.get("classifier_from_token") or config.values.get("method") == "no_post_processing":
        raise ModelError(
            "`classifier_from_token` is not supported: a classifier needs a head of its own",
            hint=f"use a checkpoint that has been converted to a {_CLASSIFIER} model",
        )
    if not architecture.endswith(_CLASSIFIER):
        raise ModelError(
            f"{quote(architecture)} has no head to classify with",
            hint=f"use a {_CLASSIFIER} checkpoint, or pass `--convert embed`",
        )
    names = config.get("id2label", JsonObject(), {})
    count = config.get("num_labels", Integer(1, 2**20), len(names) or 2)
    return tuple(str(names.get(str(index), names.get(index, f"LABEL_{index}"))) for index in range(count))


def _choose_activation(config: ModelConfig, recipe: Recipe, num_labels: int) -> Activation:
    problem = config.get("problem_type", OneOf("single_label_classification", *_BY_PROBLEM), None)
    named = (
        recipe.activation
        or config.get("sentence_transformers", JsonObject(), {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function", Text(), None)
    )
    if problem is not None or named is None:
        return _BY_PROBLEM.get(problem, "softmax" if num_labels > 1 else "sigmoid")
    if (name := str(named).rpartition(".")[2]) not in _BY_CLASS:
        raise ModelError(
            f"the classifier's activation {quote(named)} is not supported",
            note=f"{', '.join(_BY_CLASS)} are",
            hint='`--hf-overrides \'{"problem_type": "regression"}\'` gives the logits',
        )
    return _BY_CLASS[name]
