import pytest

from tests.support.pooling import write_pooling_model


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return write_pooling_model(tmp_path_factory.mktemp("embedder"), "BertModel", mode="mean_tokens")


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return write_pooling_model(tmp_path_factory.mktemp("reranker"), "BertForSequenceClassification", num_labels=1)
