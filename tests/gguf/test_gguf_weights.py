"""Blocks against the `gguf` package, and whole models against transformers with the dequantized weights."""

import copy

import gguf
import numpy as np
import pytest
import torch
import transformers
from llguidance import grammar_from
from msgspec import structs

from firstlight import LLM, SamplingParams
from firstlight.config.host import Memory
from firstlight.config.options import EngineOptions
from firstlight.config.parallel import Gpu, Seat
from firstlight.config.resolve import Model
from firstlight.engine.core import Core
from firstlight.engine.ray.files import Found, paths_in, relocated
from firstlight.exceptions import ModelError
from firstlight.frontend.model_info import ModelInfo
from firstlight.kernels.cuda.operators.products import ProductOperators
from firstlight.kernels.self_test import self_test
from firstlight.layers.base import Portion
from firstlight.loader import files
from firstlight.loader.gguf import FromBlocks
from tests.quantization.support import PROMPT, logprobs
from tests.support.adapters import LORA, write_adapter
from tests.support.engine import as_table, engine_config, job, new_core, run
from tests.support.gguf_files import FACTORS, Type, make_tiny, random_blocks
from tests.support.shards import logprobs_of, native, serve, split_config

UP = "blk.0.ffn_up.weight"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "rope_theta": 1e4}
LINEAR = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}


def assert_exact(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def assert_near(found, expected):
    """Integer products round each activation by up to 1/254 of its run's largest. Wrong weights give a KL over 0.1."""
    assert (expected.exp() * (expected - found)).sum(-1).max() < 2e-3


@pytest.mark.parametrize("integer", [True, False], ids=["integer", "float"])
@pytest.mark.parametrize("name", FACTORS)
def test_any_portion_of_a_matrix_is_what_the_gguf_package_makes_of_it(tiny, tmp_path, monkeypatch, name, integer):
    monkeypatch.setattr(files, "PIECE_VALUES", 16 * 768)
    blocks = random_blocks(np.random.default_rng(1), name, (50, 768), factor_bits=11)
    path = tiny.write(tmp_path / "m.gguf", tensors={UP: (blocks, Type[name])})
    matrix = engine_config(path, integer_products=integer).weights.tensors["model.layers.0.mlp.up_proj.weight"]
    expected = torch.from_numpy(gguf.dequantize(blocks, Type[name]))
    assert (matrix.layout is not None) == (integer or name in ("Q8_0", "Q4_0", "Q5_0", "Q6_K"))
    # A K-quant's scale and offset are each rounded to 11 bits. Either term of a weight is under twice the largest.
    error = float(expected.abs().max()) * (2**-9 if name.endswith("K") and matrix.layout else 2**-22)
    reader = files.Files()
    for rows, columns in [(range(50), range(768)), (range(3, 40), range(288, 608))]:
        pieces = FromBlocks(reader, matrix, Portion((50, 768), (rows,), columns)).values()
        found = torch.cat([piece.clone() for _, piece in pieces])
        torch.testing.assert_close(found, expected[rows][:, columns], atol=error, rtol=0)
    reader.close()


def test_a_llama_of_every_type_matches_transformers(tiny, tiny_file, monkeypatch, caplog):
    monkeypatch.setattr(files, "PIECE_VALUES", 48 * 256)  # pieces that end inside heads
    expected = tiny.logprobs(PROMPT)
    assert_near(logprobs(tiny_file, native()), expected)
    assert "without integer products" not in caplog.text
    assert_exact(logprobs(tiny_file, native(), integer_products=False), expected)
    assert "Q4_K is dequantized" in caplog.text
    assert "Q6_K is widened to 8 bits" in caplog.text


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("qwen2", {"tie_word_embeddings": True, "rope_parameters": YARN}),
        ("qwen3", {"num_attention_heads": 8, "rope_parameters": LINEAR}),
        pytest.param("qwen3moe", {}, marks=pytest.mark.full),
    ],
)
def test_the_other_architectures_match_transformers(tmp_path, architecture, settings):
    tiny = make_tiny(tmp_path, architecture, **settings)
    path = tiny.write(tmp_path / "m.gguf")
    assert_exact(logprobs(path, native(), integer_products=False), tiny.logprobs(PROMPT))
    assert_near(logprobs(path, native())[:1], tiny.logprobs(PROMPT)[:1])


@pytest.mark.full
def test_a_file_that_pools_by_its_last_token_serves_embeddings(tmp_path):
    tiny = make_tiny(tmp_path, "qwen3")
    path = tiny.write(tmp_path / "m.gguf", {"qwen3.pooling_type": 3, "tokenizer.ggml.add_eos_token": True})
    with LLM(str(path), dtype="float32", integer_products=False) as llm:
        (output,) = llm.embed("once upon a time")
    assert output.prompt_token_ids[-1] == 2
    with torch.no_grad():
        last = tiny.oracle.model(torch.tensor([output.prompt_token_ids])).last_hidden_state[0, -1]
    torch.testing.assert_close(torch.tensor(output.outputs.embedding), last / last.norm(), atol=1e-4, rtol=0)


@pytest.mark.full
def test_shards_and_stages_cut_blocks_and_permuted_heads(tiny, tiny_file):
    assert_exact(logprobs_of(split_config(tiny_file, 4, integer_products=False), PROMPT), tiny.logprobs(PROMPT))
    assert_near(logprobs_of(split_config(tiny_file, 2, 2), PROMPT), tiny.logprobs(PROMPT))


def test_a_split_file_is_read_from_any_of_its_parts(tiny, tiny_file, tmp_path):
    tiny.write(tmp_path / "m.gguf", split_max_tensors=15)
    parts = sorted(tmp_path.iterdir())
    assert torch.equal(logprobs(parts[1], native()), logprobs(tiny_file, native()))
    assert paths_in(engine_config(tmp_path)) == set(map(str, parts))
    parts[0].rename(tmp_path / "renamed.gguf")
    with pytest.raises(ModelError, match=r"00001-of-00003\.gguf is missing"):
        engine_config(parts[1])
    with pytest.raises(ModelError, match="is part 1 of 3, and its name says 1 of 1"):
        engine_config(tmp_path / "renamed.gguf")


def test_a_ray_node_reads_every_tensor_from_its_own_copy(tiny_file):
    own = Found("/node/tiny.gguf", (1, 2))
    tensors = relocated(engine_config(tiny_file), {str(tiny_file): own}).weights.tensors
    stored = [getattr(each, "codes", each) for each in tensors.values()]
    assert {(each.path, each.stamp) for each in stored} == {(own.path, own.stamp)}


def test_a_draft_model_need_not_be_in_the_models_format(tiny_file, tiny_llama):
    for model, draft, load_format in [(tiny_file, tiny_llama, "gguf"), (tiny_llama, tiny_file, "safetensors")]:
        assert engine_config(model, load_format=load_format, spec_model=str(draft)).speculation.draft.weights.tensors


@pytest.mark.full
@torch.no_grad()
def test_an_adapter_of_the_hub_model_fits_the_files_permuted_heads(tiny, tiny_file, tmp_path):
    written, merged = write_adapter(tmp_path, tiny.oracle.state_dict()), copy.deepcopy(tiny.oracle)
    for name, change in written.changes.items():
        merged.get_parameter(name).add_(change)
    expected = merged(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    size = expected.shape[1]
    scored = job(PROMPT, prompt_logprobs=size, logprobs=size, adapter=written.read(tiny_file))
    for integer, check in [(False, assert_exact), (True, assert_near)]:
        (result,) = serve(split_config(tiny_file, 2, **LORA, integer_products=integer), scored)
        check(as_table(result.prompt_scores + result.scores, size), expected)


def test_a_16_bit_file_can_be_quantized_at_load(tmp_path):
    tiny = make_tiny(tmp_path, types=["F16"])
    path = tiny.write(tmp_path / "m.gguf")
    assert {layout.kind for layout in engine_config(path, quantization="int8").weights.layouts} == {"int8"}
    assert_near(logprobs(path, native(), quantization="int8"), tiny.logprobs(PROMPT))


def test_the_weights_stay_as_small_as_the_file(tmp_path):
    path = make_tiny(tmp_path, types=FACTORS).write(tmp_path / "m.gguf")
    assert engine_config(path).memory.weight_bytes < 1.1 * path.stat().st_size


def test_a_gpu_gets_only_layouts_that_it_has_kernels_for(tiny_file):
    seat = Seat(Memory(2**34, 2**34), 1, gpu=Gpu(0, "pretend"))
    layouts = Model(EngineOptions(model=str(tiny_file))).engine_config(None, (), seats=[seat]).weights.layouts
    assert {(each.kind, each.offsets, each.integer) for each in layouts} == {("int4", 0, 0), ("int8", 0, 0)}


@pytest.mark.full
def test_the_products_of_a_gpus_rung_take_every_type(tiny, tiny_file):
    kernels, options = ProductOperators(), {"integer_products": False, "max_num_seqs": 1}
    kernels.prepare(engine_config(tiny_file, **options))
    assert_exact(logprobs(tiny_file, kernels, **options), tiny.logprobs(PROMPT))


def test_random_weights_take_the_files_types(tiny_file):
    assert engine_config(tiny_file, load_format="dummy").weights.layouts == engine_config(tiny_file).weights.layouts
    assert logprobs(tiny_file, native(), load_format="dummy").isfinite().all()


@pytest.mark.parametrize(("name", "value"), [("Q4_0", np.nan), ("Q6_K", 60000)])
def test_a_scale_that_is_not_finite_stops_the_load(tiny, tmp_path, name, value):
    blocks = random_blocks(np.random.default_rng(0), name, (256, 256))
    start = next(iter(FACTORS[name]))
    blocks[200, start : start + 2] = np.array([value], np.float16).view(np.uint8)
    with pytest.raises(ModelError, match=f"is damaged\nnote: {UP} has scales that are not finite"):
        new_core(tiny.write(tmp_path / "m.gguf", tensors={UP: (blocks, Type[name])}), native())


def test_the_engine_follows_a_grammar_with_the_files_tokenizer(tiny_file):
    tokenizer = ModelInfo(EngineOptions(model=str(tiny_file))).tokenizer
    core = Core(structs.replace(engine_config(tiny_file), vocabulary=tokenizer.vocabulary), native())
    grammar = grammar_from("regex", "DEF upon é")
    (result,) = run(core, job(PROMPT, grammar=grammar, max_tokens=20, stop_token_ids=frozenset({2})))
    assert b"".join(map(tokenizer.token_bytes, result.token_ids)).decode() == "DEF upon é</s>"


@pytest.mark.full
@pytest.mark.parametrize("integer", [True, False], ids=["integer", "float"])
def test_every_rung_passes_its_self_test_on_every_type(kernels, tiny_file, integer):
    assert self_test(kernels, engine_config(tiny_file, integer_products=integer)) is None


@pytest.mark.full
def test_llm_agrees_with_transformers_reading_the_same_file(tmp_path):
    path = make_tiny(tmp_path).write(tmp_path / "m.gguf")
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype=torch.float32)
    with LLM(str(path), dtype="float32", integer_products=False, quantization="gguf", load_format="gguf") as llm:
        params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
        (output,) = llm.chat([{"role": "user", "content": "once upon a time"}], params)
    prompt, reply = output.prompt_token_ids, output.outputs[0]
    with torch.no_grad():
        expected = oracle(torch.tensor([[*prompt, *reply.token_ids]])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    found = [scores[token].logprob for token, scores in zip(reply.token_ids, reply.logprobs, strict=True)]
    assert_exact(torch.tensor(found), expected[range(8), reply.token_ids])
