"""The source of a matrix that is stored in GGUF's quantized blocks."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from firstlight.config.gguf.header import damaged
from firstlight.config.gguf.tensors import BlockMatrix, stored_scheme
from firstlight.kernels.interface import Quantized
from firstlight.layers.base import Codes, Form, Portion
from firstlight.loader.files import Files, covering, row_ranges, within
from firstlight.loader.gguf_blocks import decode
from firstlight.loader.sources import Source

_LARGEST_SCALE = torch.finfo(torch.float16).max


class FromBlocks(Source):
    """A shard's columns may start inside a block. If they stay quantized, `Share` has kept each group whole."""

    def __init__(self, files: Files, matrix: BlockMatrix, portion: Portion) -> None:
        super().__init__(portion)
        self._files, self._matrix = files, matrix
        self._stored = Quantized.of(stored_scheme(matrix.format).layout("float32"), matrix.shape[1])
        if matrix.layout is not None:
            self.form = Form(Quantized.of(matrix.layout, len(portion.inputs)))

    def _read_run(self, run: range) -> Iterator[tuple[range, Tensor | Codes]]:
        format, columns = self._matrix.format, self._portion.inputs
        blocks = covering(columns, format.values)
        inputs = within(columns, blocks.start * format.values)
        groups = within(covering(columns, format.group_size), blocks.start * format.values // format.group_size)
        for rows in row_ranges(run, self._matrix.shape):
            codes, scales, offsets = self._decode(rows, blocks)
            if self.form is None:
                yield rows, self._stored.dequantize(codes, scales, offsets)[:, inputs].contiguous()
                continue
            if widening := self.form.layout.middle - self._stored.middle:
                codes += widening
            own_offsets = None if offsets is None else offsets[:, groups].half().contiguous()
            yield rows, Codes(codes[:, inputs].contiguous(), scales[:, groups].half().contiguous(), own_offsets)

    def _decode(self, rows: range, blocks: range) -> Codes:
        matrix, size = self._matrix, self._matrix.format.nbytes
        data = self._files.part(matrix.codes, rows, range(blocks.start * size, blocks.stop * size))
        codes, scales, offsets = decode(matrix.format.name, data.view(np.uint8).reshape(-1, size))
        if not all(each.abs().max() <= _LARGEST_SCALE for each in (scales, offsets) if each is not None):
            raise damaged(matrix.codes.path, f"{matrix.module} has scales that are not finite in 16 bits")
        by_row = len(rows), -1
        return Codes(
            torch.from_numpy(codes).view(by_row), scales.view(by_row), None if offsets is None else offsets.view(by_row)
        )
