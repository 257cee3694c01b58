"""An encoder's part of the memory plan."""

import pytest
from msgspec import structs
from safetensors.torch import load_file, save_file

from firstlight.config.host import Memory
from firstlight.config.memory_planner import plan_memory
from firstlight.config.options import EngineOptions
from firstlight.config.parallel import Place, Seat
from firstlight.config.resolve import Model
from firstlight.config.seat_memory import Occupant
from firstlight.config.sharding import Share
from firstlight.config.spec import AttentionSpec, EncoderSpec, LayerSpec, MlpSpec, ModelSpec
from firstlight.config.weight_bytes import CountedBytes, EstimatedBytes
from firstlight.exceptions import ModelError, ResourceError
from tests.support.checkpoints import edit_json
from tests.support.engine import engine_config
from tests.support.vision import write_seeing

MIB = 2**20
LAYER = LayerSpec(AttentionSpec(heads=8, kv_heads=8, head_dim=128, rope=None), MlpSpec(1024))
TEXT = ModelSpec(1000, 1024, (LAYER,) * 8, 16384, 1e-6, True)  # a context takes 512 MiB of keys and values
ENCODER = EncoderSpec(("image",), "", ("visual.",), 0, 40 * MIB, 200 * MIB, 16, None, {})


def plan(encoder, *free_mib, context=16384, **options):
    """With a stage for each amount of memory."""
    checked = EngineOptions(model=".", pipeline_parallel_size=len(free_mib), **options)
    seats = (Seat(Memory(2**40, free * MIB), 1) for free in free_mib)
    occupants = [Occupant(seat, Share(Place(checked.split, rank)), 0) for rank, seat in enumerate(seats)]
    spec = structs.replace(TEXT, encoder=encoder)
    return plan_memory(spec, checked, context=context, kv_dtype="float16", occupants=occupants)


def test_working_memory_and_encodings_come_out_of_the_kv_cache():
    text, seeing = plan(None, 4096), plan(ENCODER, 4096)
    assert (text.encoding_bytes, seeing.encoding_bytes, seeing.idle_encoding_bytes) == (0, 296 * MIB, 256 * MIB)
    assert text.kv_bytes - seeing.kv_bytes == (300 + 296) * MIB
    assert ("media" in text.describe(), "encoded media up to 296.0 MiB" in seeing.describe()) == (False, True)


def test_in_a_shortage_there_is_room_for_one_medium_and_then_the_context_comes_first():
    memory = plan(ENCODER, 1024)
    assert (memory.encoding_bytes, memory.max_model_len < 16384) == (40 * MIB, True)
    assert plan(ENCODER, 1024, context=1024, kv_cache_memory_bytes="32M").kv_bytes == 32 * MIB


def test_no_room_is_kept_for_an_encoding_that_the_context_could_not_hold():
    huge = structs.replace(ENCODER, max_encoded_bytes=2**40)
    assert plan(huge, 4096, context=1024).encoding_bytes == (4 + 256) * MIB


def test_every_running_sequence_can_hold_what_it_attends_to_where_memory_allows():
    listening = structs.replace(ENCODER, is_attended_to=True)
    assert plan(listening, 8192, max_num_seqs=20).encoding_bytes == (20 * 40 + 256) * MIB
    assert 8 * 40 * MIB < plan(listening, 2048, max_num_seqs=20).encoding_bytes < 20 * 40 * MIB


def test_only_the_first_stage_pays():
    assert plan(ENCODER, 8192, 1024).kv_bytes == plan(None, 8192, 1024).kv_bytes
    assert plan(ENCODER, 1024, 8192).kv_bytes < plan(None, 1024, 8192).kv_bytes


def test_a_model_that_fits_only_without_its_encoder_says_so():
    plan(None, 700)
    with pytest.raises(ResourceError, match=r"(?s)encoding media up to 340.0 MiB.*`--language-model-only`"):
        plan(ENCODER, 700)
    plan(None, 1024, max_model_len=16384)
    with pytest.raises(ResourceError, match=r"(?s)cannot hold one request.*`--language-model-only`"):
        plan(ENCODER, 1024, max_model_len=16384)


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    return write_seeing(tmp_path_factory.mktemp("smolvlm"), "smolvlm")


def test_an_encoders_weights_are_counted_on_every_shard_of_the_first_stage_alone(smolvlm):
    split = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    seeing, text = (engine_config(smolvlm, language_model_only=each, **split) for each in (False, True))

    def sizes(config):
        counted = CountedBytes(config.spec, config.weights, "float32")
        estimated = EstimatedBytes(config.spec, config.weights, "float32", random=False)
        return [each.of(config.for_rank(rank).share, False) for each in (counted, estimated) for rank in range(4)]

    tower = pytest.approx(4 * seeing.spec.encoder.num_weights, rel=0.05)  # which leaves out norms and biases
    assert [ours - theirs for ours, theirs in zip(sizes(seeing), sizes(text), strict=True)] == [tower, tower, 0, 0] * 2


@pytest.mark.parametrize(("limits", "is_loaded"), [({"video": 0}, True), ({"image": 0}, False)])
def test_an_encoder_is_loaded_only_if_some_medium_that_it_takes_is_allowed(smolvlm, limits, is_loaded):
    spec = Model(EngineOptions(model=str(smolvlm), limit_mm_per_prompt=limits)).spec
    assert (spec.encoder is not None) == is_loaded


def test_a_tower_that_no_medium_may_reach_is_not_read(tmp_path):
    folder = write_seeing(tmp_path, "qwen3.5")
    edit_json(folder / "preprocessor_config.json", patch_size=14)
    assert Model(EngineOptions(model=str(folder), limit_mm_per_prompt={"image": 0})).spec.encoder is None
    with pytest.raises(ModelError, match="patch_size"):
        Model(EngineOptions(model=str(folder)))


def test_a_fine_tune_in_one_file_that_has_dropped_the_tower_serves_text(tmp_path):
    folder = write_seeing(tmp_path, "qwen3.5")
    tensors = {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}
    for path in folder.glob("model*"):
        path.unlink()
    before_the_download = Model(EngineOptions(model=str(folder)))
    save_file({name: each for name, each in tensors.items() if "visual" not in name}, folder / "model.safetensors")
    assert engine_config(folder).spec.encoder is None
    with pytest.raises(ModelError, match="`--language-model-only`"):
        before_the_download.engine_config(None, ())
