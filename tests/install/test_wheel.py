"""What `make dist` builds, installed as a stranger would: outside the checkout, in a new environment.

Only torch is pinned, so a dependency's new release that breaks an install shows here. FIRSTLIGHT_TEST_PYTHON names
another Python to install with, which keeps any torch that it has.
"""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from packaging.utils import parse_wheel_filename

from firstlight.kernels.ladder import usable_rungs
from firstlight.version import __version__
from tests.support.checkpoints import SMOL_135M
from tests.support.server import serve

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]  # the first test compiles the kernels

ROOT = Path(__file__).parents[2]
LIBRARY = "firstlight/kernels/cpu/libfirstlight_kernels.so"
OTHER_PYTHON = os.environ.get("FIRSTLIGHT_TEST_PYTHON")
HI = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0, "max_tokens": 12}
OUTSIDE = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "MAKE", "MFLAGS"))}


def run(*command, **keywords):
    done = subprocess.run(command, capture_output=True, text=True, **{"env": OUTSIDE} | keywords)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@dataclass
class Environment:
    folder: Path
    brought: frozenset = frozenset()  # the packages that came with the wheel

    @property
    def python(self):
        return self.folder / "bin/python"

    @property
    def variables(self):
        """With no program on PATH but the environment's own."""
        kept = {name: value for name, value in OUTSIDE.items() if name not in ("CC", "CXX")}
        return kept | {"PATH": str(self.folder / "bin"), "XDG_STATE_HOME": str(self.folder), "PIP_COMPILE": "0"}

    def run(self, *arguments, **keywords):
        return run(self.python, *arguments, **{"env": self.variables, "cwd": self.folder} | keywords)

    def check_that_it_chats_on_the_fastest_rung(self, folder):
        program = self.folder / "bin/firstlight"
        with serve(folder, SMOL_135M, env=self.variables, program=program, cwd=folder) as server:
            assert "Paris" in server.json("/v1/chat/completions", HI)["choices"][0]["message"]["content"]
            (loaded,) = {each.path for each in server.engine.memory_maps() if each.path.endswith(LIBRARY)}
            assert Path(loaded).is_relative_to(self.folder)
            assert re.search(rf"ready in .*\b{usable_rungs()[0]}\b", server.log.read_text())
            assert "warning" not in server.log.read_text()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, as one commit."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*author, "commit", "--message", "All"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def building(repository, tmp_path_factory):
    """Variables under which every build from source, in whatever folder, shares the compiling done by `make dist`."""
    builds = str(tmp_path_factory.mktemp("builds"))
    flags = run("make", "--silent", "--eval", 'flags: ; @echo "$(DIST_CXXFLAGS)"', "flags", cwd=repository).strip()
    cache = {"CMAKE_CXX_COMPILER_LAUNCHER": "ccache", "CCACHE_BASEDIR": builds} if shutil.which("ccache") else {}
    return (
        OUTSIDE | cache | {"TMPDIR": builds, "CXXFLAGS": flags, "FIRSTLIGHT_REQUIRE_KERNELS": "1", "PIP_COMPILE": "0"}
    )


@pytest.fixture(scope="module")
def dist(repository, building):
    run("make", "dist", f"PYTHON={sys.executable}", cwd=repository, env=building | {"CXXFLAGS": "-march=native"})
    return repository / "dist"


@pytest.fixture(scope="module")
def wheel(dist):
    (only,) = dist.glob("*.whl")
    return only


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("environment"))
    sharing, pins = (
        (["--system-site-packages"], []) if OTHER_PYTHON else ([], [f"torch=={torch.__version__.partition('+')[0]}"])
    )
    run(OTHER_PYTHON or sys.executable, "-m", "venv", *sharing, environment.folder)
    report = json.loads(environment.run("-m", "pip", "install", "--quiet", "--report", "-", *pins, wheel))
    environment.brought = frozenset(each["metadata"]["name"].lower() for each in report["install"])
    yield environment
    shutil.rmtree(environment.folder)


def test_one_wheel_serves_every_python_and_every_glibc_that_torch_does(repository, dist, wheel):
    assert {path.name for path in dist.iterdir()} == {wheel.name, f"firstlight-{__version__}.tar.gz"}
    tags = parse_wheel_filename(wheel.name)[3]
    assert {(tag.interpreter, tag.abi) for tag in tags} == {("py3", "none")}
    shown = " ".join(run(repository / ".venv/bin/auditwheel", "show", wheel).split())
    found = re.search(r'consistent with the following platform tag: "(manylinux_2_(\d+)_\w+)"', shown)
    assert found[1] in {tag.platform for tag in tags}
    assert int(found[2]) <= 28, shown


def files_of(wheel):
    return {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name and not name.endswith("/")}


def test_the_wheel_holds_the_whole_package_and_the_sdist_the_whole_repository(repository, dist, wheel):
    assert files_of(wheel) == {LIBRARY, *run("git", "ls-files", cwd=repository / "src").splitlines()}
    with tarfile.open(next(dist.glob("*.tar.gz"))) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert names == {"PKG-INFO", *run("git", "ls-files", cwd=repository).splitlines()}


def test_what_dockerignore_lets_through_builds_the_same_files(repository, building, wheel, tmp_path):
    context = Path(building["TMPDIR"], "context")
    context.mkdir()
    run("cp", "-r", *re.findall(r"^!(.*)", (repository / ".dockerignore").read_text(), re.M), context, cwd=repository)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, context, env=building)
    assert files_of(next(tmp_path.glob("*.whl"))) == files_of(wheel)


OLD_CPUS = {"x86_64": {"qemu64": "portable", "SandyBridge": "portable", "Haswell": "avx2"}}
OLD_CPUS["aarch64"] = {"cortex-a53": "neon"}


@pytest.mark.parametrize(("cpu", "rung"), OLD_CPUS[platform.machine()].items())
def test_the_wheel_computes_on_an_older_cpu_than_built_it(installed, cpu, rung):
    generator = torch.Generator().manual_seed(0)
    weights, x = (torch.randn(rows, 40, generator=generator) for rows in (64, 5))
    command = f"qemu-{platform.machine()}", "-cpu", cpu, installed.python, Path(__file__).with_name("old_cpu.py")
    result = json.loads(run(*command, input=json.dumps([weights.tolist(), x.tolist()])))
    assert result["rungs"][0] == rung
    expected = x.double() @ weights.double().T
    torch.testing.assert_close(torch.tensor(result["logits"]), expected.flatten().float())
    torch.testing.assert_close(torch.tensor(result["log_totals"]), expected.logsumexp(1).float())


def test_from_the_wheel_it_chats_with_no_compiler(installed, tmp_path):
    assert not any(shutil.which(name, path=installed.variables["PATH"]) for name in ("cc", "gcc", "c++", "g++"))
    installed.check_that_it_chats_on_the_fastest_rung(tmp_path)


def test_the_base_install_brings_no_extra(installed):
    assert "uvicorn" in installed.brought
    assert not installed.brought & {"av", "pillow", "ray", "transformers", "pydantic", "scipy", "cmake"}


SERVE = (
    "import sys; from firstlight.cli.main import main; sys.exit(main(['serve', sys.argv[1], '--host=127.0.0.1', {}]))"
)
READ = """from firstlight.frontend.media import decoding, items
import io, wave
file = io.BytesIO()
with wave.open(file, "w") as sound:
    sound.setparams((1, 2, 16000, 0, "NONE", ""))
    sound.writeframes(bytes(3200))
decoding.read_sound(file.getvalue(), 16000, items.Limits())
import numpy
decoding.as_picture(numpy.zeros((4, 4, 3), "uint8"), items.Limits())"""
# Only a GPU's ladder misses Triton; test_gpu_ladder.py has that line.
TRITON = "import sys; from firstlight.extras import how_to_install; sys.exit(how_to_install('triton'))"
WANTING_AND_USING = {
    "media": (READ, READ),
    "ray": (SERVE.format("'--port=0', '--distributed-executor-backend=ray'"), "import ray.util"),
    "transformers": (SERVE.format("'--port=0', '--model-impl=transformers'"), "import firstlight.models.hosted.model"),
    "triton": (TRITON, "import firstlight.kernels.cuda.make_pack, triton.language"),
}


@pytest.mark.parametrize("extra", WANTING_AND_USING)
def test_a_missing_extra_names_a_command_that_installs_it(installed, tiny_llama, extra):
    wanting, using = WANTING_AND_USING[extra]
    options = {"env": installed.variables | {"PATH": ""}, "cwd": installed.folder}  # not even activated
    refusal = subprocess.run([installed.python, "-c", wanting, tiny_llama], capture_output=True, text=True, **options)
    assert refusal.returncode != 0
    (command,) = re.findall(r"run `(.* install .*)`", refusal.stderr)
    run("/bin/sh", "-c", command, **options)
    installed.run("-c", using)


def test_from_a_git_url_it_builds_its_kernels_and_chats(installed, repository, building, tmp_path):
    installed.run("-m", "pip", "uninstall", "--yes", "firstlight")
    installed.run("-m", "pip", "install", "--no-cache-dir", f"git+{repository.as_uri()}", env=building)
    assert f"firstlight @ git+{repository.as_uri()}@" in installed.run("-m", "pip", "freeze")
    installed.check_that_it_chats_on_the_fastest_rung(tmp_path)
