"""Tiny models that embed or classify, and a way to run them in the test's own process."""

import itertools
import json
import string
from types import SimpleNamespace

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from firstlight.config.options import EngineOptions
from firstlight.engine.core import Core
from firstlight.engine.messages import Stats
from firstlight.frontend.frontend import Frontend
from firstlight.frontend.model_info import ModelInfo
from firstlight.frontend.pooling import Reading, generations_of
from firstlight.frontend.prompts import Tokenization
from firstlight.kernels.reference import TorchKernels
from firstlight.pooling_params import PoolingParams
from firstlight.server.adapters import ServedAdapters
from firstlight.server.app import App
from firstlight.server.routes import routes_for
from firstlight.server.service import Service
from firstlight.server.status import Status
from firstlight.server.tools import ToolPolicy
from firstlight.startup import Startup
from tests.support.checkpoints import TINY, write_tokenizer

ENCODER = {
    "vocab_size": 70,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 300,
}
TEXTS = ["a", "Once upon a time", "the quick brown fox jumps over the lazy dog " * 8, "b c", ""]


def write_pooling_model(folder, architecture, *, mode=None, normalize=True, **config):
    """With a `mode`, it has the files that sentence-transformers writes."""
    torch.manual_seed(0)
    model_class, is_encoder = getattr(transformers, architecture), "bert" in architecture.lower()
    model = model_class(model_class.config_class(**(ENCODER if is_encoder else TINY) | config))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if "norm.weight" in name.lower() else 0.0, 0.15)
    model.save_pretrained(folder)
    if is_encoder:
        write_word_pieces(folder, is_roberta="Roberta" in architecture)
    else:
        write_tokenizer(folder)
    if mode:
        kinds = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if normalize else {})
        modules = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in kinds.items()]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir()
        (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
    return folder


def write_word_pieces(folder, *, is_roberta):
    """A token for each letter."""
    pieces = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *(mark + c for mark in ("", "##") for c in string.ascii_lowercase)]
    tokenizer = Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    framing = processors.RobertaProcessing if is_roberta else processors.BertProcessing
    tokenizer.post_processor = framing(("[SEP]", 2), ("[CLS]", 0))
    tokenizer.add_special_tokens(pieces[:4])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "[PAD]"}))


@torch.no_grad()
def oracle(folder, *texts, max_length=None):
    """What transformers makes of one text or a pair: its final states, or its logits."""
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    classifies = architecture.endswith("Classification")
    model = (getattr(transformers, architecture) if classifies else transformers.AutoModel).from_pretrained(folder)
    return [_run(model, folder, each, max_length, classifies) for each in texts]


def _run(model, folder, texts, max_length, classifies):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if max_length:
        tokenizer.enable_truncation(max_length)
    encoding = tokenizer.encode(*([texts] if isinstance(texts, str) else texts))
    types = {"token_type_ids": torch.tensor([encoding.type_ids])} if model.config.model_type == "bert" else {}
    output = model(torch.tensor([encoding.ids]), **types)
    return output.logits[0] if classifies else output.last_hidden_state[0]


class LocalEngine:
    """Stands in for the replicas and their processes. It runs what is submitted to its end, at once."""

    clients = (SimpleNamespace(num_held=0, stats=Stats(), failure=None, is_ready=True),)
    num_restarts, failure, sleep = 0, None, SimpleNamespace(is_sleeping=False, level=None)

    def __init__(self, kernels):
        self.startup, self.new_id, self._kernels = Startup(), itertools.count().__next__, kernels
        self.startup.enter("ready")
        self.steps = []  # the jobs of each

    def claim_seats(self, sources):
        return []

    def start(self, config):
        self.core = Core(config, self._kernels)

    def submit(self, requests):
        requests = list(requests)
        listeners = {job.id: listener for request in requests for job, listener in request}
        for job, _ in itertools.chain(*requests):
            self.core.add(job)
        while self.core.has_work:
            for update in self.core.step(self.steps.append):
                listeners[update.job_id](update)
        return [0] * len(requests)

    def abort(self, job_ids):
        pass


class Pooled:
    """The front's own way from texts to results."""

    def __init__(self, folder, kernels=None, **options):
        info = ModelInfo(EngineOptions(model=str(folder), **{"dtype": "float32"} | options))
        self.engine = LocalEngine(kernels or TorchKernels())
        self.frontend = Frontend(info, self.engine)
        self.pooler = self.frontend.require_pooler()

    def pool(self, texts, params=None, **how):
        all_params = [params or PoolingParams()] * len(texts)
        return self._values(self.pooler.pool(texts, all_params, Reading(Tokenization(True, **how))))

    def score(self, queries, documents, **how):
        return self._values(self.pooler.score(queries, documents, PoolingParams(), Reading(Tokenization(True, **how))))

    def _values(self, results):
        self.frontend.submit(generations_of(results), lambda choice, delta: None)
        errors = [each.generations[0].choices[0].output.error for each in results]
        return [error or torch.tensor(each.value()) for each, error in zip(results, errors, strict=True)]


def application(frontend, options):
    status = Status(frontend.engine)
    tools, adapters = ToolPolicy(options, frontend.info), ServedAdapters(frontend.info, options)
    app, service = App(options, status, []), Service(frontend, options, tools, adapters, status)
    app.open(routes_for(service), service.metrics.http_request)
    return app.asgi
