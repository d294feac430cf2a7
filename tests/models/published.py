"""Writes a small model's checkpoint in the forms in which models are published."""

import json
from pathlib import Path

import torch


def own_folder(me, model, **options):
    """Gives the folder, and its tensors."""
    from safetensors.torch import load_file

    model.save_pretrained(folder := Path(me.folder, str(me.rank)), **options)
    return folder, load_file(folder / "model.safetensors")


def rewrite(folder, tensors, quantization=None):
    from safetensors.torch import save_file

    save_file({key: value.clone() for key, value in tensors.items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = quantization
    (folder / "config.json").write_text(json.dumps(config))


def quantised(weight, style, block):
    """The FP8 weight, its scales, and what they stand for, block by block."""
    rows, columns = (1, weight.shape[-1]) if style == "rows" else block
    counts = -(-weight.shape[-2] // rows), -(-weight.shape[-1] // columns)
    exponents = torch.randint(-9, -4, (*weight.shape[:-2], *counts))
    data, meant = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
    for row in range(counts[0]):
        for column in range(counts[1]):
            at = (
                ...,
                slice(row * rows, (row + 1) * rows),
                slice(column * columns, (column + 1) * columns),
            )
            scale = 2.0 ** exponents[..., row, column, None, None]
            data[at] = (weight[at] / scale).clamp(-448, 448).to(data.dtype)
            meant[at] = data[at].float() * scale
    return data, (exponents + 127).byte() if style == "exponents" else 2.0**exponents, meant
