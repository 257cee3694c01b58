"""Real engine processes, real signals. test_supervisor.py covers the policy's corners."""

import signal
from contextlib import closing

import psutil
import pytest

from firstlight import LLM, SamplingParams
from firstlight.config.resolve import sample_engine_config
from firstlight.engine.client import EngineClient
from firstlight.engine.survey import Survey
from firstlight.exceptions import EngineError, InstallationError, ModelError
from firstlight.kernels.ladder import usable_rungs
from firstlight.sampling_params import StructuredOutputsParams
from tests.support import faults
from tests.support.checkpoints import copy_of, edit_tensors
from tests.support.ranks import client_of, rank_processes
from tests.support.server import wait_until

RUNGS = usable_rungs()
POISON = 77
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logit_bias={POISON: -100})
PROMPTS = [{"prompt_token_ids": ids} for ids in ([5, 6, 7], [8, POISON, 9], [10, 11])]
full = pytest.mark.full


def start(model, **options):
    """In float32, since answers are compared between rungs, and one rounds the inputs of bfloat16 matrices."""
    return LLM(model, dtype="float32", **options)


@pytest.fixture
def inject(tmp_path, monkeypatch):
    def arrange(*arguments):
        faults.inject(tmp_path, *arguments)
        monkeypatch.syspath_prepend(tmp_path)

    return arrange


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with start(tiny_llama, stall_timeout=3) as llm:
        yield llm


@pytest.fixture(scope="module")
def answers(llm):
    return tokens(llm.generate(PROMPTS, GREEDY))


def tokens(outputs):
    return [output.outputs[0].token_ids if output.error is None else output.error for output in outputs]


def run_out_of_memory(engine):
    engine.rlimit(psutil.RLIMIT_AS, (2**20, 2**20))  # from here on, the kernel refuses it any more memory


@pytest.mark.parametrize(
    ("harm", "told"),
    [
        (lambda engine: engine.kill(), "killed by SIGKILL"),
        pytest.param(lambda engine: engine.send_signal(signal.SIGSEGV), "ended by SIGSEGV", marks=full),
        pytest.param(lambda engine: engine.suspend(), "something stopped it for 3 s", marks=full),
    ],
    ids=["kill", "segv", "stop"],
)
def test_output_is_exactly_what_it_would_have_been(llm, monkeypatch, caplog, harm, told):
    schema = {"type": "array", "items": {"type": "integer", "minimum": 100, "maximum": 999}, "minItems": 150}
    common = {"n": 2, "seed": 3, "max_tokens": 500, "logprobs": 2, "frequency_penalty": 0.4, "repetition_penalty": 1.2}
    params = [
        SamplingParams(ignore_eos=True, presence_penalty=0.3, **common),
        SamplingParams(structured_outputs=StructuredOutputsParams(json=schema), **common),
    ]
    expected = [output.outputs for output in llm.generate(["a time"] * 2, params)]
    engine, deliver = rank_processes(llm)[0], llm._frontend._on_update

    def deliver_and_harm(choice, listener, update):
        deliver(choice, listener, update)
        has_fifth_token = 0 <= len(choice.output.token_ids) - 5 < len(update.token_ids)
        if choice.job.sampling.grammar and choice.index == 1 and has_fifth_token:
            harm(engine)

    monkeypatch.setattr(llm._frontend, "_on_update", deliver_and_harm)
    assert [output.outputs for output in llm.generate(["a time"] * 2, params)] == expected
    assert (told in caplog.text, client_of(llm).rung) == (True, RUNGS[0])


@full
def test_an_engine_that_runs_out_of_memory_is_replaced_on_the_same_rung(llm, caplog):
    prompt, scored = {"prompt_token_ids": list(range(5, 305)) * 3}, SamplingParams(seed=1, prompt_logprobs=20)
    llm.generate("a", GREEDY)
    run_out_of_memory(rank_processes(llm)[0])
    found = llm.generate([prompt] * 8, scored)
    assert ("the engine died" in caplog.text, client_of(llm).rung) == (True, RUNGS[0])
    assert tokens(found) == tokens(llm.generate([prompt] * 8, scored))


@pytest.mark.parametrize(
    ("how", "told"),
    [
        ("SIGILL", "it was ended by SIGILL"),
        pytest.param("raise", "injected", marks=full),
        pytest.param("hang", "it made no progress for 1 s", marks=full),
        pytest.param("hang-with-gil", "it made no progress for 1 s", marks=full),
    ],
)
def test_a_rung_that_fails_its_self_test_is_struck_out_in_one_line(tiny_llama, answers, inject, caplog, how, told):
    inject(faults.in_self_test, {RUNGS[0]: how})
    with start(tiny_llama, stall_timeout=3 if "hang" in how else 30) as llm:
        assert (tokens(llm.generate(PROMPTS, GREEDY)), client_of(llm).rung) == (answers, RUNGS[1])
    (line,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert line.startswith(f"the {RUNGS[0]} kernels failed their self-test and are struck out: {told}")


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ((faults.wrong_numbers, RUNGS[0]), "failed their self-test.*\nnote: .* is off by"),
        pytest.param((faults.in_self_test, {RUNGS[0]: "segfault"}), "failed their self-test.*\n.*SIGSEGV", marks=full),
        pytest.param((faults.without_library,), "were not built", marks=full),
    ],
)
def test_strict_kernels_refuse_instead(tiny_llama, inject, fault, told):
    inject(*fault)
    with pytest.raises(InstallationError, match=told) as refusal:
        LLM(tiny_llama, strict_kernels=True)
    assert "`--strict-kernels` forbids a fallback" in refusal.value.message


def test_without_the_compiled_library_pytorch_answers_and_the_cost_is_told(tiny_llama, answers, inject, caplog):
    inject(faults.without_library)
    with start(tiny_llama) as llm:
        assert tokens(llm.generate(PROMPTS, GREEDY)) == answers
    assert caplog.text.count("were not built, so plain PyTorch runs") == 1
    assert "slower" in caplog.text


@pytest.mark.parametrize("how", ["segfault", pytest.param("hang", marks=full), pytest.param("raise", marks=full)])
@pytest.mark.full
def test_a_rung_that_fails_on_the_first_real_request_is_struck_out(tiny_llama, answers, inject, caplog, how):
    inject(faults.in_kernel, how, RUNGS[0])
    with start(tiny_llama, stall_timeout=3 if how == "hang" else 30) as llm:
        assert (tokens(llm.generate(PROMPTS, GREEDY)), client_of(llm).rung) == (answers, RUNGS[1])
    assert f"the {RUNGS[0]} kernels failed on a request that the next rung can run" in caplog.text


@pytest.mark.parametrize("how", ["segfault", pytest.param("hang", marks=full), pytest.param("SIGKILL", marks=full)])
@pytest.mark.full
def test_a_request_that_keeps_killing_the_engine_fails_alone(tiny_llama, answers, inject, how):
    inject(faults.in_step, how, POISON)
    with start(tiny_llama, stall_timeout=3 if how == "hang" else 30) as llm:
        first, error, last = tokens(llm.generate(PROMPTS, GREEDY, raise_errors=False))
        assert ([first, last], client_of(llm).rung) == (answers[::2], RUNGS[0])
    assert isinstance(error, EngineError)
    assert "this request kills the engine" in str(error)


@pytest.mark.full
def test_a_very_slow_step_is_left_alone(tiny_llama, answers, inject):
    inject(faults.slow_kernels, 0.15)  # a step is over 25 calls
    with start(tiny_llama, stall_timeout=3, enforce_eager=True) as llm:
        assert tokens(llm.generate(PROMPTS[0], SamplingParams(temperature=0, max_tokens=1))) == [answers[0][:1]]
        assert client_of(llm).num_restarts == 0


def test_a_broken_torch_is_diagnosed_and_reported(tiny_llama, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('libgomp.so.1: cannot open shared object file: No such')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InstallationError, match=r"while importing\nnote: .*libgomp.*\nhint: install the") as failure:
        LLM(tiny_llama, report_file=str(tmp_path / "report"))
    assert failure.value.kind == "shared-library-missing"
    assert 'torch.py", line 1' in (tmp_path / "report").read_text()


@full
def test_an_import_that_hangs_is_noticed(tiny_llama, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import time; time.sleep(3600)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(EngineError, match=r"3 times while importing\nnote: it made no progress"):
        LLM(tiny_llama, stall_timeout=2)


def test_a_broken_torch_ends_a_download(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('broken')")
    monkeypatch.syspath_prepend(tmp_path)
    with closing(EngineClient()) as engine, pytest.raises(InstallationError, match="ImportError: broken"):
        wait_until(engine.check_import)


@full
def test_a_weight_file_that_was_replaced_is_not_read_at_its_old_offsets(tiny_llama, tmp_path):
    folder = copy_of(tiny_llama, tmp_path)
    with LLM(folder) as llm:
        edit_tensors(folder / "model.safetensors", lambda tensors: tensors.update(extra=tensors["lm_head.weight"] + 1))
        rank_processes(llm)[0].kill()
        with pytest.raises(ModelError, match="has changed since"):
            llm.generate("a")


def test_a_model_that_makes_only_nan_never_becomes_ready(tiny_llama, tmp_path):
    folder = copy_of(tiny_llama, tmp_path)
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors["model.norm.weight"].fill_(float("nan")))
    with pytest.raises(ModelError, match=r"cannot generate a token\nnote: the model's logits are NaN"):
        LLM(folder)


@full
def test_a_survey_outlives_the_rungs_that_it_tries(inject):
    inject(faults.in_self_test, {RUNGS[0]: "SIGILL", "torch": "raise"})
    with Survey() as survey:
        problems = {result.name: result.problem for result in survey.run(sample_engine_config()) if result.runs_here}
    assert problems == dict.fromkeys(RUNGS) | {
        RUNGS[0]: "it was ended by SIGILL (Illegal instruction)",
        "torch": "injected",
    }
