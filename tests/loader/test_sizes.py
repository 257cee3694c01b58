"""What is downloaded, what is held, and what is held at once."""

import msgspec
import pytest

from firstlight.config.engine_config import EngineConfig
from firstlight.config.source import Source
from firstlight.exceptions import ModelError
from firstlight.kernels.cpu.library import load_library
from firstlight.kernels.cpu.native import NativeKernels
from firstlight.loader import files
from tests.kernels.rungs import HERE
from tests.support.checkpoints import edit_tensors
from tests.support.engine import engine_config, new_core
from tests.support.published import VARIANTS, make


def test_a_file_of_skipped_tensors_is_neither_fetched_nor_read(tmp_path, monkeypatch):
    fetched, folder = [], make("ling").write(tmp_path)
    (folder / VARIANTS["ling"].mtp_file).write_text("not safetensors")
    monkeypatch.setattr(Source, "fetch", lambda self, names, on_download: fetched.extend(names))
    engine_config(folder)
    assert fetched == sorted(file.name for file in folder.glob("model-0*"))


@pytest.mark.parametrize(
    ("format", "options"),
    [
        (None, {}),
        (None, {"quantization": "fp8"}),
        (None, {"quantization": "int4"}),
        ("awq", {"integer_products": True}),
        ("fp8-block", {}),
        ("ct-int4-experts", {}),
        ("gptq-int4-desc-act", {}),
        ("ct-int8-group-asym", {}),
    ],
)
def test_the_memory_plan_counts_what_the_kernels_hold(format, options, tmp_path):
    class Counting(NativeKernels):
        held = 0

        def new_matrix(self, *shape, **traits):
            matrix = super().new_matrix(*shape, **traits)
            self.held += matrix.data.nbytes + (0 if matrix.order is None else matrix.order.nbytes)
            return matrix

    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 1}
    folder = make("qwen3-moe", format, **sizes).write(tmp_path)
    kernels, options = Counting(load_library(), HERE[0], 1), {"dtype": "bfloat16", **options}
    new_core(folder, kernels, **options)
    assert engine_config(folder, **options).memory.weight_bytes == pytest.approx(kernels.held, rel=0.02)
    assert engine_config(folder, load_format="dummy", **options).memory.weight_bytes < 1.02 * kernels.held


def test_stacked_experts_are_read_a_few_rows_at_a_time(tmp_path, monkeypatch):
    reads, read = [], files.Files._read
    monkeypatch.setattr(files, "PIECE_VALUES", 1)
    monkeypatch.setattr(files.Files, "_read", lambda *call: reads.append(len(call[-1])) or read(*call))
    published = make("qwen3.5-moe", moe_intermediate_size=200, num_hidden_layers=1)
    new_core(published.write(tmp_path))
    stack = next(tensor for name, tensor in published.tensors.items() if name.endswith("experts.gate_up_proj"))
    assert max(reads) < stack[0].nbytes / 4


def test_two_tensors_for_one_weight_are_refused(tmp_path):
    name = "model.language_model.layers.0.mlp.experts"
    folder = make("qwen3.5-moe", num_hidden_layers=1).write(tmp_path, shards=1)
    edit_tensors(
        folder / "model.safetensors",
        lambda tensors: tensors.update({f"{name}.1.down_proj.weight": tensors[f"{name}.down_proj"][1].clone()}),
    )
    with pytest.raises(ModelError, match=r"two tensors for .*experts\.1\.down_proj"):
        engine_config(folder)


@pytest.mark.parametrize("format", ["ct-int4-actorder", "gptq-int4", "fp8-block"])
def test_quantized_weights_cross_to_the_engine_unchanged(format, tmp_path):
    config = engine_config(make("llama", format, num_hidden_layers=1).write(tmp_path))
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(config), type=EngineConfig).weights == config.weights
