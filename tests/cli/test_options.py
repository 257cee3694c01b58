"""vLLM's spelling rules, config files and variables."""

import logging
import os
import shlex
from pathlib import Path

import pytest

from firstlight.cli.help import options_reference, serve_help
from firstlight.cli.serve import parse
from firstlight.config.catalogue import KNOWN, for_llm, for_server
from firstlight.config.declare import flag
from firstlight.exceptions import OptionError

YAML = """host: 127.0.0.1
port: 8118
served_model_name: PaddleOCR-VL-0.9B
gpu_memory_utilization: 0.5
enable_prefix_caching: false
mm_processor_cache_gb: 0
"""


@pytest.fixture(autouse=True)
def _clean(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "firstlight")
    for name in [name for name in os.environ if name.startswith("VLLM_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def from_yaml(tmp_path):
    def from_yaml(text, *arguments):
        (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return parse([*arguments, f"--config={tmp_path / 'c.yaml'}"])

    return from_yaml


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--max_model_len=32k", {"max_model_len": 32000}),
        ("--max-model-len 32K", {"max_model_len": 32768}),
        ("--max-model-len 25.6k", {"max_model_len": 25600}),
        ("--max-model-len -1", {"max_model_len": -1}),
        ("--kv-cache-memory=1G", {"kv_cache_memory_bytes": 2**30}),
        ("--seed -5 --seed 7", {"seed": 7}),
        ("--no-enable_prefix_caching --enforce-eager", {"enable_prefix_caching": False, "enforce_eager": True}),
        ("--served-model-name a_b c --port 1", {"served_model_name": ["a_b", "c"], "port": 1}),
        ("--tokenizer None --revision=", {"tokenizer": None, "revision": None}),
        ("--hf-token --dtype half", {"hf_token": True, "dtype": "float16"}),
        ("-q awq_marlin --language-model-only", {"quantization": "awq", "language_model_only": True}),
        ("--limit-mm-per-prompt.video.count 2", {"limit_mm_per_prompt": {"video": 2}}),
        ("--middleware a.b --middleware c.d", {"middleware": ["a.b", "c.d"]}),
        ('--allowed-origins ["*"]', {"allowed_origins": ["*"]}),
        ('--hf-overrides {"a":4K,"b":"4K"}', {"hf_overrides": {"a": 4096, "b": "4K"}}),
        (
            '--hf_overrides.a_b.c 1k --hf-overrides {"x":1} --hf-overrides.a_b.d=text --hf-overrides.e+ p,q',
            {"hf_overrides": {"a_b": {"c": 1000, "d": "text"}, "e": ["p", "q"]}},
        ),
        ("-cc.mode=3 -tp 1", {"compilation_config": {"mode": 3}, "tensor_parallel_size": 1}),
        *((spelling, {"optimization_level": "3"}) for spelling in ("-O3", "-O=3", "-O 3")),
    ],
)
def test_spelling(line, expected):
    assert parse(["m", *line.split()]) == {"model": "m"} | expected


def test_the_positional_model_wins_wherever_it_stands(from_yaml):
    assert parse(["--model", "a"])["model"] == from_yaml("model: a")["model"] == "a"
    assert parse(["--model=a", "--enforce-eager", "b"])["model"] == from_yaml("model: a", "b")["model"] == "b"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--max-model-len 1.5K", "must be a positive size"),
        ("--max-num 4", r"(?s)ambiguous.*--max-num-seqs"),
        ("--enable-prefix-cachng", "did you mean `--enable-prefix-caching`"),
        ("--hf-overrides [1]", "JSON object"),
        ("--enable-log-outputs", "needs `--enable-log-requests`"),
        (
            "--enable-ssl-refresh --kv-transfer-config.a 1",
            "`--enable-ssl-refresh` and `--kv-transfer-config` are not supported",
        ),
        ("--nnodes 2 --master-addr a", "(?s)`--nnodes 2` is not supported.*`--distributed-executor-backend ray`"),
        ("-dp 4 -dpl 2", "(?s)`--data-parallel-size-local 2` is not supported.*`ray start`"),
        ("-dp 2 --data-parallel-rank 0", "`--data-parallel-rank 0` is not supported"),
        ("-q bitsandbytes", "`--quantization` must be one of fp8, .*, not 'bitsandbytes'"),
        ('--limit-mm-per-prompt {"image":-1}', "must be a JSON object of counts"),
        ("--kv-cache-dtype nvfp4", "`--kv-cache-dtype` must be one of"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(OptionError, match=message):
        for_server(parse(["m", *line.split()]))


def test_the_founding_commands_are_accepted(from_yaml, caplog):
    line = """M --host 127.0.0.1 --trust-remote-code --max-model-len 16384 --quantization fp8 --max-logprobs 64
        --served-model-name x --tensor-parallel-size 2 --gpu-memory-utilization 0.9 --enable-prefix-caching
        --limit-mm-per-prompt {"image":0} --max-num-seqs 1 --gdn-prefill-backend triton"""
    engine, server = for_server(parse(line.split()))
    assert engine.split.shards == 2
    assert (engine.max_model_len, engine.max_logprobs, server.served_model_name) == (16384, 64, ["x"])
    assert (engine.quantization, engine.asks_for_text_only) == ("fp8", True)
    assert caplog.messages == ["no effect in firstlight: --gdn-prefill-backend"]

    engine, server = for_server(from_yaml(YAML, "./M"))
    assert (server.port, server.served_model_name, engine.enable_prefix_caching) == (8118, ["PaddleOCR-VL-0.9B"], False)

    keywords = {"model": "M", "reasoning_parser": "qwen3", "max_model_len": 32768, "gpu_memory_utilization": 0.9}
    keywords |= {"download_dir": Path("/models"), "trust_remote_code": True, "max_num_seqs": 64}
    assert for_llm(keywords).download_dir == "/models"
    assert for_llm(keywords | {"tensor_parallel_size": 2}).split.num_ranks == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_config_file_as_people_save_it_reads_like_a_clean_one(from_yaml, encoding):
    messy = "---\r\n# ours\r\n\r\n" + YAML.replace("_", "-").replace("\n", "  \r\n\r\n")
    assert from_yaml(messy.encode(encoding), "m") == from_yaml(YAML, "m")


def test_tabs_no_break_spaces_and_exponents_read_as_meant(from_yaml):
    values = from_yaml("port:\t1\t# ours\n\t\nseed:\xa02\nhf-overrides: {rms_norm_eps: 1e-6}\n", "m")
    assert values == {"model": "m", "port": 1, "seed": 2, "hf_overrides": {"rms_norm_eps": 1e-6}}


def test_a_config_file_takes_lists_and_mappings_and_loses_to_the_command_line(from_yaml):
    text = (
        "port: 1\nserved-model-name: [1.10, no]\napi-key: 0123\nhf-overrides: {a: {b: 2}}\nmax-model-len: 8K\nseed:\n"
    )
    engine, server = for_server(from_yaml(text, "m", "--port", "2"))
    assert (server.port, server.served_model_name, server.api_key) == (2, ["1.10", "no"], ["0123"])
    assert (engine.hf_overrides, engine.max_model_len, engine.seed) == ({"a": {"b": 2}}, 8192, 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: 1\nmax_modl_len: 5", r"(?s)line 2 .*did you mean `max_model_len`"),
        ("port: eighty", r"(?s)`--port` must be.*line 1"),
        ("- port", "must map option names"),
        ("api-key: 's3cret\nport: 1", "not valid YAML on line"),
        ("api-key: *s3cret", "not valid YAML on line 1"),
        ("hf-overrides: {a: !other b}", "not valid YAML"),
        ("api-key: {s3cret: 1}", "`--api-key` must be"),
        ("hf-overrides: {a: !!python/name:os.getcwd ''}", "not valid YAML"),
    ],
)
def test_a_bad_config_file_is_refused_by_line_without_its_secrets(from_yaml, text, message):
    with pytest.raises(OptionError, match=message) as refusal:
        from_yaml(text, "m")
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    "line", ["--apikey=s3cret", "--api-kye s3cret", "--enforce-eager s3cret", "'--api-key s3cret'"]
)
def test_a_mistyped_command_shows_no_secret(line):
    with pytest.raises(OptionError) as refusal:
        parse(["m", *shlex.split(line)])
    assert "s3cret" not in str(refusal.value)


def test_variables(monkeypatch, caplog):
    for name, value in {"API_KEY": "k", "CPU_KVCACHE_SPACE": "2", "MAX_STOP_STRINGS": "9", "USE_V1": "1"}.items():
        monkeypatch.setenv(f"VLLM_{name}", value)
    engine, server = for_server({"model": "m"})
    assert (server.api_key, engine.kv_cache_memory_bytes, server.max_stop_strings) == (["k"], 2**31, 9)
    assert caplog.messages == ["no effect in firstlight: VLLM_USE_V1"]
    assert for_server({"model": "m", "api_key": ["flag"]})[1].api_key == ["flag"]
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    with pytest.raises(OptionError, match="VLLM_USE_MODELSCOPE is not supported"):
        for_server({"model": "m"})


def test_data_parallel_flags_that_ask_for_what_we_do_are_honoured():
    for line, backend in (("-dpl 2 -dpa 10.0.0.1 -dpb mp", "mp"), ("--data-parallel-backend ray", "ray")):
        options = for_server(parse(["m", "-dp", "2", *line.split()]))[0]
        assert (options.data_parallel_size, options.distributed_executor_backend) == (2, backend)


def test_old_flags_are_translated_or_accepted(caplog):
    line = 'm --rope-scaling {"factor":4} --swap-space 4 --disable-log-requests --task generate --device cpu'
    assert for_server(parse(line.split()))[0].hf_overrides == {"rope_scaling": {"factor": 4}}
    assert "--swap-space, --disable-log-requests" in caplog.text


def test_help_is_short_and_every_flag_can_be_found():
    assert len(serve_help("").splitlines()) < 35
    assert "--block-size" in serve_help("cache")
    assert "--port" not in serve_help("cache")
    assert "--ssl-keyfile" in serve_help("ssl")
    everything = serve_help("all").replace("[no-]", "")
    translated = ["rope_scaling", "rope_theta", "data_parallel_backend"]
    assert [name for name in KNOWN if flag(name) not in everything] == translated


def test_the_docs_list_the_options_as_declared():
    text = (Path(__file__).parents[2] / "docs/options.md").read_text()
    assert text.endswith(options_reference()), "run `make docs`"
