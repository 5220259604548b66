"""Takes .tfold files apart and puts them together, with nothing of truefold's."""

import hashlib
import json
import zipfile
from pathlib import Path

import torch

VERSION_1 = Path(__file__).parent / "data" / "version1.tfold"
VERSION_2 = VERSION_1.with_name("version2.tfold")


class Ranker(torch.nn.Module):
    """The model of the files that have kernels."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.arange(24 * 24.0).view(24, 24).sin())

    def forward(self, x):
        hidden = torch.layer_norm(x @ self.weight + x, [24])
        return hidden, hidden.argmax(-1)


def entries(path=VERSION_1):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write(path, parts, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in parts.items():
            archive.writestr(name, data)
    return path


def edited(parts, name, change):
    """`parts` after `change` has had its way with a JSON entry, with every hash right again."""
    value = json.loads(parts[name])
    change(value)
    return replaced(parts, name, json.dumps(value).encode())


def replaced(parts, name, data):
    """`parts` with an entry of under 16 MiB replaced, and every hash right again."""
    parts = parts | {name: data}
    if name != "manifest.json":
        record = {"size": len(data), "sha256": [hashlib.sha256(data).hexdigest()] * bool(data)}
        return edited(parts, "manifest.json", lambda m: m["entries"].update({name: record}))
    line = f"{hashlib.sha256(data).hexdigest()}  manifest.json\n"
    return parts | {"manifest.sha256": line.encode()}
