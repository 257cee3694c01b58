"""Reads `doctor`'s command line. A bad serve flag is a finding, and must not stop the other checks."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from firstlight.cli.flags import CommandLine
from firstlight.config.catalogue import KNOWN, secrets_among
from firstlight.config.declare import Option, flag
from firstlight.config.text_files import user_path
from firstlight.exceptions import OptionError
from firstlight.readers import Anything, Boolean, ListOf, Number, OneOf, Text

OWN = {
    "json": Option(False, Boolean(), "Print one JSON object."),
    "for": Option("firstlight", OneOf("firstlight", "vllm"), "The engine to check for."),
    "python": Option(None, Text(), "With `--for vllm`: the interpreter that has vLLM."),
    "probe_timeout": Option(30, Number(0, above=True), "With `--for vllm`: seconds that a compiler or tool may take."),
}
_CONFIG = {"config": Option(None, Text())}
_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=|$)")
# The checks for vLLM compute with these. Any other value is vLLM's business, even one that firstlight refuses.
_READ_FOR_VLLM = """model revision download_dir hf_token hf_overrides host port uds api_key max_model_len nnodes
    gpu_memory_utilization kv_cache_memory_bytes cpu_offload_gb quantization
    tensor_parallel_size pipeline_parallel_size data_parallel_size"""


@dataclass
class Arguments:
    own: dict[str, Any]
    values: dict[str, Any] = field(default_factory=dict)  # the serve options that could be read, by name
    problems: list[OptionError] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)  # for vLLM: every long flag, as it was spelt

    @property
    def secrets(self) -> list[str]:
        return secrets_among(self.values)


class _AnyOption(dict[str, Option]):
    """For a config file, in which any key may be one of vLLM's."""

    def __contains__(self, name: object) -> bool:
        return True

    def __missing__(self, name: str) -> Option:
        return Option(None, Anything())


def _as_in_vllm(name: str, declared: Option) -> Option:
    if name in _READ_FOR_VLLM.split() or isinstance(declared.shape, Boolean):
        return declared
    return replace(declared, reader=ListOf(Anything()) if isinstance(declared.shape, ListOf) else Anything())


def _groups(arguments: Sequence[str]) -> list[list[str]]:
    """Each flag with the words that follow it, after the words that come before any flag."""
    groups: list[list[str]] = [[]]
    for argument in arguments:
        if _FLAG.match(argument):
            groups.append([])
        groups[-1].append(argument)
    return groups


def _spelling(group: list[str]) -> str:
    return re.split("[=.]", "".join(group[:1]))[0].replace("_", "-")


def read_arguments(arguments: Sequence[str]) -> Arguments:
    """Raises only for a mistake in doctor's own flags."""
    leading, *groups = _groups(arguments)
    own_groups = [group for group in groups if _spelling(group) in map(flag, OWN)]
    line = CommandLine([word for group in own_groups for word in group], OWN)
    read = Arguments({name: declared.default for name, declared in OWN.items()} | line.values)
    for_vllm = read.own["for"] == "vllm"
    if not for_vllm and (misplaced := sorted({"python", "probe_timeout"} & line.values.keys())):
        raise OptionError(f"`{flag(misplaced[0])}` needs `--for vllm`")
    known = {name: _as_in_vllm(name, declared) for name, declared in KNOWN.items()} if for_vllm else KNOWN
    _read_flags(read, [leading + line.positionals, *(each for each in groups if each not in own_groups)], known)
    if path := read.values.pop("config", None):
        _read_file(read, user_path(path), _AnyOption(known) if for_vllm else known)
    read.values = {name: value for name, value in read.values.items() if value is not None}
    return read


def _read_flags(read: Arguments, groups: list[list[str]], known: dict[str, Option]) -> None:
    for_vllm, spellings = read.own["for"] == "vllm", list(map(flag, known | _CONFIG))
    kept: list[str] = []
    unknown: dict[str, Any] = {}
    strays: list[str] = []  # what followed a flag that could not be read, and its value
    for group in groups:
        spelling = _spelling(group)
        read.flags += [spelling] if spelling.startswith("--") and spelling != "--config" else []
        try:
            CommandLine(group, known | _CONFIG)
            kept += group
        except OptionError as error:
            strays += group[1 if "=" in group[0] else 2 :]
            shorts = [declared.short for declared in known.values()]
            if for_vllm and spelling.startswith("-") and spelling not in (*spellings, *shorts):
                unknown[spelling.lstrip("-").replace("-", "_")] = True
            else:
                read.problems.append(error)
    line = CommandLine(kept, known | _CONFIG)
    read.values = unknown | line.values
    if len(line.positionals) > 1:  # not shown: one could be a key
        message = f"{len(line.positionals)} arguments belong to no flag, and only the model may"
        read.problems.append(OptionError(message, hint="quote values that hold spaces; a switch takes no value"))
    if line.positionals and (len(line.positionals) == 1 or groups[0]):
        read.values["model"] = line.positionals[0]
    if "model" not in read.values and (folders := [word for word in strays if os.path.isfile(f"{word}/config.json")]):
        read.values["model"] = folders[0]  # any other word could be a key, which must not be sent to the hub


def _read_file(read: Arguments, path: Path, known: dict[str, Option]) -> None:
    from firstlight.cli.config_file import read_config_file

    try:
        values = read_config_file(path, known)
    except OptionError as error:
        read.problems.append(error)
        return
    read.flags += map(flag, values)
    read.values = values | read.values
