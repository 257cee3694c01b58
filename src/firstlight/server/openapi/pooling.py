"""The replies of the routes that embed, classify and score."""

from typing import Any, Literal, NotRequired, TypedDict

from firstlight.server.wire import Json


class InputUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class _Reply(TypedDict):
    id: str
    model: str
    usage: InputUsage


class _Listing(_Reply):
    object: Literal["list"]
    created: int


class Embedding(TypedDict):
    index: int
    object: Literal["embedding"]
    embedding: list[float] | str


class Embeddings(_Listing):
    data: list[Embedding]


class PooledVector(TypedDict):
    index: int
    object: Literal["pooling"]
    data: list[float] | str


class PooledVectors(_Listing):
    data: list[PooledVector]


class Classification(TypedDict):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class Classifications(_Listing):
    data: list[Classification]


class PairScore(TypedDict):
    index: int
    object: Literal["score"]
    score: float


class PairScores(_Listing):
    data: list[PairScore]


class RankedDocument(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[Json]


class Ranking(_Reply):
    results: list[RankedDocument]


_TEXT, _DOCUMENTS = {"input": "Once upon a time"}, {"documents": ["It rains.", "It is noon."]}
POSTS: dict[str, tuple[str, Any, Json]] = {
    "/v1/embeddings": ("Embed texts.", Embeddings, _TEXT),
    "/pooling": ("Embed or classify texts, whichever the model does.", PooledVectors, _TEXT),
    "/classify": ("The probability of each label, for each text.", Classifications, _TEXT),
    **dict.fromkeys(("/score", "/v1/score"), ("Score pairs of texts.", PairScores, {"queries": "When?"} | _DOCUMENTS)),
    **dict.fromkeys(
        ("/rerank", "/v1/rerank", "/v2/rerank"), ("Sort documents by score.", Ranking, {"query": "When?"} | _DOCUMENTS)
    ),
}
