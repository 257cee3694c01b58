"""POST /v1/embeddings, /classify, /pooling, /score and /rerank"""

import base64
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from firstlight.config.pooling import Pooling
from firstlight.exceptions import ValidationError
from firstlight.frontend.generation import Handling
from firstlight.frontend.media.parts import parts_of_chat
from firstlight.frontend.pooling import Reading, Result, generations_of
from firstlight.frontend.prompts import Tokenization
from firstlight.log import quote
from firstlight.pooling_params import PoolingParams
from firstlight.server.reply import WholeReply
from firstlight.server.requests import QueuedRequest
from firstlight.server.service import MAX_EXPANDED_BYTES, Service
from firstlight.server.turn import ChatRequest
from firstlight.server.wire import Json

_MAX_VALUES = MAX_EXPANDED_BYTES // 4  # tokens in a request's jobs, and numbers in their results
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Texts = str | list[str] | None


class _Request(QueuedRequest, kw_only=True):
    use_activation: bool | None = None
    normalize: bool | None = None  # the same, from older clients

    # Known only so that they can be refused: ignoring one would give a wrong answer.
    padding: Literal["max_length", "do_not_pad"] | None = None
    mm_processor_kwargs: Any = None

    def check(self) -> None:
        self.refuse("mm_processor_kwargs")
        if self.padding == "max_length":
            raise ValidationError("`padding` is not supported: texts are never padded", param="padding")

    def params(self, **more: Any) -> PoolingParams:
        return PoolingParams(
            use_activation=self.normalize if self.use_activation is None else self.use_activation, **more
        )

    def reading(self, service: Service, count: int, *, adds: bool = True, **more: Any) -> Reading:
        """For so many inputs, which is checked before any is tokenized."""
        if count > (limit := min(service.options.max_n_sequences, _MAX_VALUES // _width(service))):
            raise ValidationError(f"the request has {count} inputs, and the limit is {limit}", param="input")
        adds = adds if self.add_special_tokens is None else self.add_special_tokens
        how = Tokenization(adds, self.truncate_prompt_tokens, self.truncation_side)
        return Reading(how, Handling(self.priority or 0), self.cache_salt, max_pair_tokens=_MAX_VALUES, **more)


class ClassifyRequest(_Request, kw_only=True):
    input: str | list[str | int | list[int]] | None = None
    messages: list[Json] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: Json | None = None

    def check(self) -> None:
        super().check()
        for part in parts_of_chat(self.messages):
            raise part.refuse(f"it holds {part.kind}, and only text can be embedded or classified")

    def results(self, service: Service, params: PoolingParams) -> list[Result]:
        pooler = service.frontend.require_pooler(params.task)
        inputs = self._inputs(service)
        reading = self.reading(service, len(inputs), adds=self.messages is None)
        return pooler.pool(inputs, [params] * len(inputs), reading)

    def _inputs(self, service: Service) -> list[Any]:
        if self.messages is None:
            if self.input is None or self.input == []:
                raise ValidationError("`input` is missing or empty", param="input")
            return [self.input] if isinstance(self.input, str) or isinstance(self.input[0], int) else self.input
        if self.input is not None:
            raise ValidationError("only one of `input` and `messages` may be given", param="input")
        chat = ChatRequest.like(self).chat(service, None)
        chat = replace(chat, add_generation_prompt=bool(self.add_generation_prompt))  # off unless asked for
        return [service.frontend.prompts.expand_chat(chat)]


class EmbeddingRequest(ClassifyRequest, kw_only=True):
    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] | None = None
    embed_dtype: Literal["float32", "float16"] | None = None  # of base64
    endianness: Literal["native", "big", "little"] | None = None

    def encoded(self, result: Result) -> list[float] | str:
        if self.encoding_format != "base64":
            values: list[float] = result.value().tolist()
            return values
        is_big = (sys.byteorder if self.endianness in (None, "native") else self.endianness) == "big"
        dtype = (">" if is_big else "<") + ("f2" if self.embed_dtype == "float16" else "f4")
        return base64.b64encode(result.value().astype(dtype).tobytes()).decode()


class PoolingRequest(EmbeddingRequest, kw_only=True):
    task: str | None = None


class _PairsRequest(_Request, kw_only=True):
    documents: _Texts = None
    max_tokens_per_query: _Count | None = None  # 0: no limit
    max_tokens_per_doc: _Count | None = None

    # For models that score through a chat template. As above, they are refused.
    instruction: Any = None
    chat_template_kwargs: Any = None

    def check(self) -> None:
        super().check()
        self.refuse("instruction", "chat_template_kwargs")

    def scores(self, service: Service, queries: _Texts, documents: _Texts) -> list[Result]:
        pooler, limits = service.frontend.require_pooler(), (self.max_tokens_per_query, self.max_tokens_per_doc)
        texts = _listed(documents)
        reading = self.reading(service, len(texts), text_limits=tuple(limit or None for limit in limits))
        return pooler.score(_listed(queries), texts, self.params(), reading)


class ScoreRequest(_PairsRequest, kw_only=True):
    queries: _Texts = None
    items: _Texts = None
    text_1: _Texts = None
    text_2: _Texts = None
    data_1: _Texts = None
    data_2: _Texts = None

    def one_of(self, *names: str) -> _Texts:
        given: list[_Texts] = [value for name in names if (value := getattr(self, name)) is not None]
        if len(given) != 1:
            raise ValidationError(f"exactly one of {quote(list(names))} is needed", param=names[0])
        return given[0]


class RerankRequest(_PairsRequest, kw_only=True):
    query: str
    top_n: _Count | None = None  # 0: all
    return_documents: bool | None = None


def _width(service: Service) -> int:
    spec = service.frontend.config.spec
    return (spec.pooling and spec.pooling.num_labels) or spec.hidden_size


def _listed(texts: _Texts) -> list[str]:
    return [texts] if isinstance(texts, str) else texts or []


class _Reply(WholeReply):
    def __init__(self, service: Service, request: _Request, results: list[Result]) -> None:
        super().__init__(service, request, generations_of(results))
        self.results = results

    def usage(self) -> Json:
        return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(result.num_tokens for result in self.results))

    def listing(self, fields: Callable[[Result], Json]) -> Json:
        data = [{"index": index} | fields(result) for index, result in enumerate(self.results)]
        head = {"id": self.id, "object": "list", "created": self.created, "model": self.model}
        return head | {"data": data, "usage": self.usage() | {"completion_tokens": 0, "prompt_tokens_details": None}}


class EmbeddingReply(_Reply):
    id_prefix = "embd-"
    kind: ClassVar[str] = "embedding"
    key: ClassVar[str] = "embedding"

    def __init__(self, service: Service, request: EmbeddingRequest) -> None:
        task = request.task if isinstance(request, PoolingRequest) else "embed"
        super().__init__(
            service, request, request.results(service, request.params(dimensions=request.dimensions, task=task))
        )
        self._encode = request.encoded

    def whole(self) -> Json:
        return self.listing(lambda result: {"object": self.kind, self.key: self._encode(result)})


class PoolingReply(EmbeddingReply):
    id_prefix, kind, key = "pool-", "pooling", "data"


class ClassifyReply(_Reply):
    id_prefix = "classify-"

    def __init__(self, service: Service, request: ClassifyRequest) -> None:
        super().__init__(service, request, request.results(service, request.params(task="classify")))

    def whole(self) -> Json:
        labels = self.service.frontend.require_pooler().pooling.labels

        def fields(result: Result) -> Json:
            probs = result.value()
            return {"label": labels[probs.argmax()], "probs": probs.tolist(), "num_classes": len(probs)}

        return self.listing(fields)


class ScoreReply(_Reply):
    id_prefix = "score-"

    def __init__(self, service: Service, request: ScoreRequest) -> None:
        texts = request.one_of("queries", "text_1", "data_1"), request.one_of("documents", "items", "text_2", "data_2")
        super().__init__(service, request, request.scores(service, *texts))

    def whole(self) -> Json:
        return self.listing(lambda result: {"object": "score", "score": result.value().item()})


class RerankReply(_Reply):
    id_prefix = "score-"

    def __init__(self, service: Service, request: RerankRequest) -> None:
        super().__init__(service, request, request.scores(service, request.query, request.documents))
        self._request = request

    def whole(self) -> Json:
        request, scores = self._request, [result.value().item() for result in self.results]
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: request.top_n or None]
        texts, shows_texts = _listed(request.documents), request.return_documents is not False
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index], "multi_modal": None}} if shows_texts else {})
            for index in best
        ]
        return {"id": self.id, "model": self.model, "usage": self.usage(), "results": results}


POSTS: dict[str, tuple[type[QueuedRequest], Callable[..., WholeReply]]] = {
    "/v1/embeddings": (EmbeddingRequest, EmbeddingReply),
    "/pooling": (PoolingRequest, PoolingReply),
    "/classify": (ClassifyRequest, ClassifyReply),
    **dict.fromkeys(("/score", "/v1/score"), (ScoreRequest, ScoreReply)),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), (RerankRequest, RerankReply)),
}


def paths_served(pooling: Pooling) -> list[str]:
    """The others answer with the reason why the model cannot."""
    useless = (EmbeddingReply,) if pooling.task == "classify" else (ClassifyReply,)
    scoring = (ScoreReply, RerankReply) if len(pooling.labels) > 1 else ()
    return [path for path, (_, reply) in POSTS.items() if reply not in (*useless, *scoring)]
