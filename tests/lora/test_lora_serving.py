"""Adapters as users meet them: through the server and `LLM`, and on a real model against PEFT."""

import json
import os
import shutil

import openai
import pytest
import torch
import transformers
from safetensors.torch import load_file

from firstlight import LLM, SamplingParams
from firstlight.exceptions import ValidationError
from firstlight.lora.request import LoRARequest
from tests.support.adapters import write_adapter
from tests.support.checkpoints import SMOL_135M, edit_json
from tests.support.server import serve, wait_until

pytestmark = pytest.mark.full
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
GREEDY = {"prompt": "once upon a time " * 4, "max_tokens": 8, "temperature": 0, "logprobs": 1}


@pytest.fixture(scope="module")
def folders(tiny_llama, tmp_path_factory):
    weights, root = load_file(tiny_llama / "model.safetensors"), tmp_path_factory.mktemp("adapters")
    return [write_adapter(root / str(seed), weights, seed=seed).folder for seed in range(2)]


@pytest.fixture(scope="module")
def tuned(tiny_llama, folders, tmp_path_factory):
    modules = f"first={folders[0]}", json.dumps({"name": "second", "path": str(folders[1]), "base_model_name": "other"})
    flags = "--served-model-name", "tiny", "--enable-lora", "--max-loras", 2, "--lora-modules", *modules
    environment = os.environ | {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with serve(tmp_path_factory.mktemp("server"), tiny_llama, *flags, env=environment) as server:
        yield server
        assert "Traceback" not in server.log.read_text()
        assert "no effect" not in server.log.read_text()


def logprobs(server, model):
    reply = server.client.completions.create(model=model, **GREEDY)
    assert reply.model == model
    return tuple(reply.choices[0].logprobs.token_logprobs)


def test_adapters_are_listed_and_chosen_by_name_in_every_protocol(tuned, folders):
    listed = [(each.id, each.parent, each.root) for each in tuned.client.models.list()]
    assert listed[1:] == [("first", "tiny", str(folders[0])), ("second", "other", str(folders[1]))]
    names, asked = ("tiny", "first", "second"), [{"role": "user", "content": "once"}]
    assert len({logprobs(tuned, name) for name in names}) == 3
    texts = set()
    for name in names:
        settings = {"model": name, "temperature": 0}
        chat = tuned.client.chat.completions.create(messages=asked, max_tokens=16, **settings)
        response = tuned.client.responses.create(input=asked, max_output_tokens=16, **settings)
        message = tuned.json("/v1/messages", settings | {"messages": asked, "max_tokens": 16})
        assert (chat.model, response.model, message["model"]) == (name,) * 3
        assert chat.choices[0].message.content == response.output_text == message["content"][0]["text"]
        texts.add(response.output_text)
    assert len(texts) == 3
    with pytest.raises(openai.NotFoundError, match="tiny, first, second"):
        logprobs(tuned, "third")
    assert {LOAD, UNLOAD} <= tuned.json("/openapi.json")["paths"].keys()


def test_an_adapter_is_loaded_replaced_and_unloaded_at_run_time(tuned, folders):
    for folder, twin in zip(folders, ("first", "second"), strict=True):
        loaded = tuned.request(LOAD, {"lora_name": "new", "lora_path": str(folder), "load_inplace": twin == "second"})
        assert (loaded.status, loaded.body) == (200, "Success: LoRA adapter 'new' added successfully.")
        assert logprobs(tuned, "new") == logprobs(tuned, twin)
    assert tuned.request(UNLOAD, {"lora_name": "new"}).body.startswith("Success:")
    with pytest.raises(openai.NotFoundError):
        logprobs(tuned, "new")


def test_a_refused_load_says_why_and_changes_nothing(tuned, folders, tmp_path):
    before, spoiled = logprobs(tuned, "first"), shutil.copytree(folders[1], tmp_path / "spoiled")
    edit_json(spoiled / "adapter_config.json", use_dora=True)
    for path, body, status, message in (
        (LOAD, {"lora_name": "first", "lora_path": str(folders[1])}, 400, "already been loaded"),
        (LOAD, {"lora_name": "first", "lora_path": str(spoiled), "load_inplace": True}, 400, "DoRA"),
        (LOAD, {"lora_name": "tiny", "lora_path": str(folders[1])}, 400, "the model itself"),
        (LOAD, {"lora_name": "x", "lora_path": str(tmp_path / "absent")}, 404, "is not a folder"),
        (LOAD, {"lora_name": "x", "lora_path": f"{tmp_path}/\0"}, 404, "is not a folder"),
        (LOAD, {"lora_name": "", "lora_path": str(folders[1])}, 400, "`lora_name` must be"),
        (LOAD, {"lora_name": "x"}, 400, "lora_path"),
        (UNLOAD, {"lora_name": "x"}, 404, "no adapter 'x'"),
    ):
        response = tuned.request(path, body)
        assert (response.status, message in json.loads(response.body)["error"]["message"]) == (status, True), body
    assert logprobs(tuned, "first") == before


def test_a_stream_outlives_its_adapters_files_its_name_and_the_engine(tuned, folders, tmp_path):
    tuned.request(LOAD, {"lora_name": "brief", "lora_path": str(shutil.copytree(folders[0], tmp_path / "brief"))})
    shutil.rmtree(tmp_path / "brief")
    settings = GREEDY | {"max_tokens": 900, "logprobs": None, "extra_body": {"ignore_eos": True}}
    expected = tuned.client.completions.create(model="first", **settings).choices[0].text
    engine = tuned.engine
    engine.suspend()
    stream = tuned.client.completions.create(model="brief", stream=True, **settings)
    wait_until(lambda: tuned.metric("vllm:num_requests_waiting"))
    tuned.request(UNLOAD, {"lora_name": "brief"})
    engine.kill()
    assert "".join(chunk.choices[0].text for chunk in stream) == expected
    assert tuned.metric("firstlight:engine_restarts") == 1
    wait_until(tuned.is_idle)
    assert tuned.metric("vllm:lora_requests_info", max_lora="2", waiting_lora_adapters="") > 0


def test_each_replica_gets_the_adapters_that_it_needs(tiny_llama, folders, tuned):
    requests = [LoRARequest(str(i), 1 + i, folders[i]) for i in (0, 0, 1, 1)]
    with LLM(str(tiny_llama), enable_lora=True, data_parallel_size=2) as llm:
        outputs = llm.generate(
            [GREEDY["prompt"]] * 4, SamplingParams(temperature=0, max_tokens=8), lora_request=requests
        )
    expected = [tuned.client.completions.create(model=name, **GREEDY).choices[0].text for name in ("first", "second")]
    assert [output.outputs[0].text for output in outputs] == [expected[0]] * 2 + [expected[1]] * 2
    assert [(output.lora_request, output.outputs[0].lora_request) for output in outputs] == [
        (each, each) for each in requests
    ]


PEFT_SETTINGS = [
    {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"},
    {"r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    {
        "r": 4,
        "target_modules": ["k_proj", "o_proj", "up_proj", "down_proj"],
        "layers_to_transform": [1, 11, 21, 29],
        "rank_pattern": {"down_proj": 12, r"1\.self_attn\.k_proj": 1},
        "alpha_pattern": {"o_proj": 40, "^model.layers.11.mlp.up_proj": 3},
    },
]


@torch.no_grad()
def test_the_real_model_matches_peft_with_adapters_that_peft_wrote(tmp_path):
    import peft

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL_135M, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(SMOL_135M).encode("The capital of France is Paris, and that of")
    requests, expected = [None], [model(torch.tensor([prompt])).logits[0].log_softmax(-1)]
    for number, settings in enumerate(PEFT_SETTINGS, 1):
        tuned = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
        for name, parameter in tuned.named_parameters():
            if "lora_B" in name:
                parameter.normal_(0, 0.05)
        tuned.save_pretrained(tmp_path / str(number))
        requests.append(LoRARequest(str(number), number, tmp_path / str(number)))
        expected.append(tuned.eval()(torch.tensor([prompt])).logits[0].log_softmax(-1))
        model = tuned.unload()
        assert (expected[-1] - expected[0]).abs().max() > 0.5

    params = SamplingParams(temperature=0, max_tokens=1, logprobs=20, prompt_logprobs=20)
    with LLM(SMOL_135M, dtype="float32", max_model_len=64, enable_lora=True, max_loras=3) as llm:
        outputs = llm.generate([{"prompt_token_ids": prompt}] * len(requests), params, lora_request=requests)
        with pytest.raises(ValidationError, match="is not a folder"):
            llm.generate("Hello", lora_request=LoRARequest("absent", 9, tmp_path / "absent"))
    for output, table in zip(outputs, expected, strict=True):
        for found, row in zip([*output.prompt_logprobs[1:], *output.outputs[0].logprobs], table, strict=True):
            # Float32 sums in another order, through 30 layers with activations in the thousands.
            assert [each.logprob for each in found.values()] == pytest.approx(row[list(found)].tolist(), abs=1e-3)
