"""The two ends of a model. Each shard holds the rows of a run of tokens."""

from collections.abc import Iterator

import torch
from torch import Tensor

from firstlight.layers.base import Backend, Table
from firstlight.layers.exchange import add_up, join
from firstlight.layers.linear import Linear


class Head(Linear):
    def __init__(self, backend: Backend, width: int, vocab_size: int) -> None:
        tokens = backend.share.channels(vocab_size)
        super().__init__(backend, width, tokens)
        self.tokens = tokens

    def forward(self, x: Tensor) -> Tensor:
        return join(self.backend, super().forward(x), self.tokens)


class Embedding(Head):
    """Stored as the head is, so that a tied model holds it once."""

    def weights(self, path: str) -> Iterator[Table]:
        yield Table(f"{path}.weight", self._portions[0], lambda form: self.fused.allocate([form])[0])

    def look_up(self, token_ids: Tensor) -> Tensor:
        if self.backend.share.num_shards == 1:
            return self.kernels.embed(token_ids, self.matrix)
        rows = self.kernels.new_rows(len(token_ids), 1).view(torch.int32).view(-1)
        self.kernels.call_out(self._find_nearest_rows, token_ids, rows)
        x = self.kernels.embed(rows, self.matrix)
        self.kernels.call_out(self._clear_foreign_tokens, token_ids, rows, x)
        return add_up(self.backend, x)

    def _find_nearest_rows(self, token_ids: Tensor, rows: Tensor) -> None:
        rows.copy_(token_ids).sub_(self.tokens.own.start).clamp_(0, self.tokens.size - 1)

    def _clear_foreign_tokens(self, token_ids: Tensor, rows: Tensor, x: Tensor) -> None:
        x.masked_fill_((rows + self.tokens.own.start != token_ids)[:, None], 0)
