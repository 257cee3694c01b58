"""Puts a text, or a pair of texts, between a model's special tokens, cut to fit without losing those."""

from typing import NamedTuple

from firstlight.frontend.tokenizer import Tokenizer


class Framed(NamedTuple):
    token_ids: list[int]
    types: list[int]  # which tell an encoder the texts of a pair apart


class Frame:
    """Learnt from one example. The tokenizer's own truncation would also build every pair of the parts cut off."""

    def __init__(self, tokenizer: Tokenizer | None, num_texts: int) -> None:
        """With no tokenizer it adds nothing."""
        # A special token and its type, or the number of a text and the type of its tokens.
        self._pieces: list[tuple[int | None, int, int]] = [(text, 0, text) for text in range(num_texts)]
        if tokenizer is not None:
            pieces = ((text, 0 if text is not None else id_, kind) for text, id_, kind in tokenizer.layout(num_texts))
            self._pieces = []
            for piece in pieces:
                if piece[0] is None or piece not in self._pieces:
                    self._pieces.append(piece)
        self.num_special = len(self._pieces) - num_texts

    def around(self, *texts: list[int]) -> Framed:
        framed = Framed([], [])
        for text, special, kind in self._pieces:
            tokens = [special] if text is None else texts[text]
            framed.token_ids.extend(tokens)
            framed.types.extend([kind] * len(tokens))
        return framed


def cut_to_fit(texts: list[list[int]], room: int, *, keep_start: bool) -> list[list[int]]:
    """Of a pair, the longer loses tokens first, and then both alike: transformers' `longest_first`."""
    lengths = [min(len(text), room) for text in texts]
    if sum(lengths) > room:
        shorter = int(len(texts[1]) < len(texts[0]))
        lengths[shorter] = min(lengths[shorter], room // 2)
        lengths[1 - shorter] = room - lengths[shorter]
    return [text[:n] if keep_start else text[len(text) - n :] for text, n in zip(texts, lengths, strict=True)]
