"""The docs' links lead somewhere, their commands parse, and their examples run."""

import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from safetensors.torch import load_file

from firstlight.cli.doctor_arguments import read_arguments
from tests.support.adapters import write_adapter
from tests.support.commands import read_flags
from tests.support.media import picture_file, pixels, sound_file, tones
from tests.support.server import serve
from tests.support.vision import write_seeing

ROOT = Path(__file__).parent.parent
PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
SPAN = re.compile(r"`([^`]+)`")
# A command starts a line or follows an operator, and variables may come before it.
COMMAND = re.compile(r"(?:^|[|&;]) *(?:\w+=\S* +)*(?:\.venv/bin/)?firstlight +([a-z].*)", re.MULTILINE)


def blocks(page, *languages):
    return [code for language, code in FENCED.findall(PAGES[page]) if language in languages]


def prose(page):
    return FENCED.sub("", PAGES[page])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each as a path from the root, and an anchor."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", SPAN.sub("", prose(page))):
        name, _, anchor = target.partition("#")
        yield str((ROOT / page).parent.joinpath(name).resolve().relative_to(ROOT)) if name else page, anchor


def firstlight_commands(page):
    """The arguments of each, up to the shell's next operator."""
    spans = [" ".join(span.split()) for span in SPAN.findall(prose(page))]
    for text in (*blocks(page, "sh", "bash"), *spans):
        for line in COMMAND.findall(text.replace("\\\n", " ")):
            words = shlex.split(line, comments=True)
            yield words[: next((at for at, word in enumerate(words) if re.match(r"\d?[|&<>]", word)), None)]


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        (page, target, anchor)
        for page in PAGES
        for target, anchor in links(page)
        if not (ROOT / target).exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert PAGES.keys() - {target for target, _ in links("README.md")} == {"README.md"}


def test_every_command_takes_its_flags(tmp_path, monkeypatch):
    def parses(arguments):
        if arguments[0] == "doctor":
            return not read_arguments(arguments[1:]).problems
        return read_flags([word for word in arguments if word != "--help"]) is not None

    monkeypatch.chdir(tmp_path)
    Path("serve.yaml").write_text(*blocks("docs/options.md", "yaml"))
    found = [(page, arguments) for page in PAGES for arguments in firstlight_commands(page) if arguments != ["bench"]]
    assert len(found) > 30
    assert [each for each in found if not parses(each[1])] == []


def examples(page):
    """The Python blocks, and the calls of curl."""
    curls = [
        line for code in blocks(page, "sh", "bash") for line in re.findall(r"^curl (?:.*\\\n)*.*", code, re.MULTILINE)
    ]
    return [[sys.executable, "-c", code] for code in blocks(page, "python")] + [
        ["sh", "-c", f"{line} --silent --show-error --fail-with-body"] for line in curls if ":8000/" in line
    ]


@pytest.fixture
def stand_ins(tiny_llama, tiny_whisper, tmp_path, monkeypatch):
    """Makes the files that examples name, and returns tiny models for those that they name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    Path("photo.png").write_bytes(picture_file(pixels()))
    Path("talk.mp3").write_bytes(sound_file(tones(), format="mp3"))
    Path("steering.py").write_text(blocks("docs/logits-processors.md", "python")[0])
    write_adapter(Path("sql-adapter"), load_file(tiny_llama / "model.safetensors"))
    write_seeing(seeing := tmp_path / "seeing", "smolvlm")
    return {"MODEL": tiny_llama, "openai/whisper-base": tiny_whisper, "HuggingFaceTB/SmolVLM-256M-Instruct": seeing}


WITH_A_SERVER_OF_THEIR_OWN = ("docs/embeddings.md", "docs/logits-processors.md", "docs/media.md", "docs/speech.md")
OUTPUTS = {"docs/python-api.md": "The capital of France is Paris.\n", "docs/embeddings.md": "384\n"}


@pytest.mark.full
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_the_examples_run(page, stand_ins, tmp_path, request):
    def adapt(text):
        for name, stand_in in stand_ins.items():
            text = text.replace(name, str(stand_in))
        return text

    with ExitStack() as stack:
        if page in WITH_A_SERVER_OF_THEIR_OWN:
            arguments = next(each[1:] for each in firstlight_commands(page) if each[0] == "serve")
            url = stack.enter_context(serve(tmp_path, *map(adapt, arguments))).url
        else:
            url = request.getfixturevalue("server").url if any(":8000" in each[-1] for each in examples(page)) else ""
        printed = ""
        for *program, code in examples(page):
            code = re.sub(r"(http://)?(localhost|127\.0\.0\.1):8000", url, adapt(code))
            printed += subprocess.check_output([*program, code], text=True)
    assert printed.startswith(OUTPUTS.get(page, ""))
