import pytest

from tests.support.gguf_files import make_tiny


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gguf_tokenizer")


@pytest.fixture(scope="session")
def tiny(tokenizer_folder):
    """A Llama with biases, Llama 3's rope, and matrices of every type."""
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return make_tiny(tokenizer_folder, attention_bias=True, mlp_bias=True, rope_parameters=rope)


@pytest.fixture(scope="session")
def tiny_file(tiny, tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("gguf") / "tiny.gguf")
