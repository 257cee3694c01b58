import json
import statistics
import subprocess
import sys

import pytest

from firstlight.cli.main import main


@pytest.fixture
def bench(tiny_llama, tmp_path):
    def run(kind, flags):
        path = tmp_path / "result.json"
        assert main(["bench", kind, "--model", str(tiny_llama), "--output-json", str(path), *flags.split()]) == 0
        return json.loads(path.read_text())

    return run


@pytest.mark.parametrize("kind", ["serve", "latency", "throughput", "startup"])
def test_help_lists_the_flags(kind, capsys):
    assert main(["bench", kind, "--help"]) == 0
    assert "  --num-" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("latncy", "did you mean `latency`"),
        ("latency", "no model is named"),
        ("latency ./m --port 1", "an option of `firstlight serve`"),
        ("throughput ./m --backend hf", "must be vllm"),
        ("throughput ./m --dataset-name custom --dataset-path ./absent", "cannot read"),
        ("startup ./m --num-iters-cold 0 --num-iters-warm 0", "nothing to measure"),
    ],
)
def test_mistakes_are_found_before_a_model_is_looked_for(arguments, words, caplog):
    assert main(["bench", *arguments.split()]) == 2
    assert words in caplog.text


@pytest.mark.full
def test_help_imports_nothing_slow():
    script = "import sys; from firstlight.cli.main import main; main(['bench', 'serve', '-h']); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1].split()
    assert not {"torch", "numpy", "tokenizers", "h11", "firstlight.llm"}.intersection(imported)


@pytest.mark.full
def test_latency_reports_the_measured_batches(bench):
    result = bench("latency", "--num-iters-warmup 1 --num-iters 3 --output-len 4 --batch-size 2 --max-num-seqs 2")
    assert len(result["latencies"]) == 3
    assert result["percentiles"]["50"] == statistics.median(result["latencies"])


@pytest.mark.full
def test_throughput_counts_every_token(bench):
    flags = "--num-prompts 5 --input-len 6 --prefix-len 2 --output-len 3 --n 2 --num-warmups 1 --skip-tokenizer-init"
    result = bench("throughput", flags)
    assert (result["num_requests"], result["total_num_tokens"]) == (5, 5 * (8 + 2 * 3))


@pytest.mark.full
def test_startup_times_whole_processes_and_their_phases(bench):
    result = bench("startup", "--num-iters-cold 1 --num-iters-warmup 0 --num-iters-warm 1 --max-model-len 64")
    for kind in ("cold", "warm"):
        assert result[f"{kind}_startup_times"] == [result[f"avg_{kind}_startup_time"]]
        assert 0 < sum(result[f"avg_{kind}_phase_times"].values()) < result[f"avg_{kind}_startup_time"]
