"""Mutates JSON as JSON, since a changed byte seldom gets past its syntax, and writes the files that it describes."""

import copy
import json
import math
import os
import shutil
from pathlib import Path

from firstlight.config.checkpoint import DTYPE_BYTES

NUMBERS = [
    0,
    1,
    -1,
    2,
    3,
    7,
    64,
    4096,
    2**20,
    2**30,
    2**31,
    2**63,
    10**400,
    0.5,
    1e-320,
    1e30,
    1e308,
    math.inf,
    math.nan,
]
TEXTS = ["", "a\nb\x1b[2J", "\0", "\ud800", "x" * 3000, "9" * 5000, "(", "a{99999999999}", "(" * 600, "..", "é", "²"]
_OTHERS = [None, True, False, [], {}, [[]], [None], [1, 1], {"": {}}]
_ITEM_BYTES = dict(zip(("F32", "F16", "BF16", "F8_E4M3", "I8", "I32", "I64"), DTYPE_BYTES.values(), strict=True))
_MAX_FILE_BYTES = 2**26


class Unwritable(Exception):
    """The document describes no file."""


def mutate_json(data, random, keys=(), words=()):
    """`keys` may be added to an object, and `words` are values that mean something to the parser."""
    root = json.loads(data)
    for _ in range(random.choice([1, 1, 2, 3])):
        parent, key = _choose_place(root, random)
        action = random.random()
        if isinstance(parent, dict) and keys and (key is None or action < 0.25):
            parent[random.choice(keys)] = _value(None, random, words)
        elif key is None:
            continue
        elif action < 0.35:
            del parent[key]
        elif action < 0.42 and isinstance(parent, dict):
            parent[_changed_text(key, random)] = parent[key] if random.random() < 0.5 else parent.pop(key)
        elif action < 0.42:
            parent.insert(key, copy.deepcopy(parent[key]))
        elif action < 0.47:
            other, other_key = _choose_place(root, random)
            parent[key] = copy.deepcopy(other if other_key is None else other[other_key])
        else:
            parent[key] = _value(parent[key], random, words)
    return json.dumps(root).encode()


def _choose_place(node, random, depth=0):
    """A container and a key in it, or None if it is empty. Large sections are entered more often."""
    keys = list(node) if isinstance(node, dict) else range(len(node))
    if not keys:
        return node, None
    sizes = [min(len(node[key]), 40) if isinstance(node[key], dict | list) else 0 for key in keys]
    (key,) = random.choices(keys, [1 + size for size in sizes])
    if isinstance(node[key], dict | list) and random.random() < (0.85 if depth else 0.98):
        return _choose_place(node[key], random, depth + 1)
    return node, key


def _value(old, random, words):
    if random.random() < 0.7:
        if isinstance(old, bool):
            return not old
        if isinstance(old, int | float):
            return random.choice([*NUMBERS, old + 1, old - 1, old * 2, old * 2, old // 2, old // 2])
        if isinstance(old, str):
            return random.choice(words) if words and random.random() < 0.5 else _changed_text(old, random)
    return copy.deepcopy(random.choice(random.choice([NUMBERS, NUMBERS, TEXTS, _OTHERS, words or TEXTS])))


def _changed_text(text, random):
    """Names are often dotted, and each part is read in its own way."""
    parts = text.split(".")
    parts[random.randrange(len(parts))] = random.choice([*TEXTS, "0", "1", "99", random.choice(parts)])
    return ".".join(parts)


def write_safetensors(path, tensors):
    """From a type and a shape for each name. The values are a hole in the file, and read as zeros."""
    header, end = {}, 0
    try:
        for name, (dtype, *shape) in tensors.items():
            size = int(_ITEM_BYTES.get(dtype, 1) * math.prod(map(int, shape)))
            header[name], end = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}, end + size
        text = json.dumps(header).encode()
    except (ArithmeticError, AttributeError, TypeError, ValueError):
        raise Unwritable from None
    write_sparse(path, len(text).to_bytes(8, "little") + text, end)


def write_sparse(path, head, num_zeros):
    if not 0 <= num_zeros <= _MAX_FILE_BYTES:
        raise Unwritable
    path.write_bytes(head)
    os.truncate(path, len(head) + num_zeros)


def write_folder(folder, files, names):
    """Of `files`, those that are among `names`."""
    shutil.rmtree(folder, ignore_errors=True)
    for name in files.keys() & names:
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            write_safetensors(path, files[name])
        else:
            path.write_text(json.dumps(files[name]))


def describe_folder(folder):
    """The document that `write_folder` takes."""
    files = {}
    for path in sorted(folder.rglob("*.*")):
        if path.suffix == ".json":
            files[str(path.relative_to(folder))] = json.loads(path.read_text())
        elif path.suffix == ".safetensors":
            data = path.read_bytes()
            header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
            header.pop("__metadata__", None)
            files[path.name] = {name: [entry["dtype"], *entry["shape"]] for name, entry in header.items()}
    return files


TOKENIZER = {"model": {"type": "BPE", "vocab": {"<s>": 0, "</s>": 1, "a": 2}, "merges": []}}
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def plain_model():
    """A folder with a Llama that has no weights."""
    if not os.path.exists("llama"):
        files = {"config.json": LLAMA, "tokenizer.json": TOKENIZER}
        write_folder("llama", files, files)
    return os.path.abspath("llama")
