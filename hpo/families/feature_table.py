"""The table of models against features, which `make docs` writes to docs/model-features.md from the adapters."""

import sys
from collections.abc import Iterator

from hpo.families.adapter import FAMILIES, Family
from hpo.families.vision import VISIONS

_COLUMNS = ("`model_type`", "Experts", "Windows", "Score cap", "Sinks", "Recurrent layers", "Ring attention")
_TEXT = """# Models and their features

Look up the `model_type` in your model's `config.json`. Every type on this page takes the fast path, and works with
FSDP, LoRA and Ulysses. [Models](models.md) has the limits, and what happens to any other type. `make docs` writes this
page from the adapters.

## Language models

A "yes" means that hpo handles the feature where a model of that type has it. The type of a multimodal checkpoint's
language model is under `text_config`."""


def manual_page() -> str:
    images = ("`model_type`", "Also trains as a text model", "M-RoPE", "Engines that cannot take its images")
    parts = (_TEXT, _table(_COLUMNS, _language_rows()), "## Models that take images", _table(images, _image_rows()))
    return "\n\n".join(parts) + "\n"


def _language_rows() -> Iterator[tuple[str | bool, ...]]:
    for name in FAMILIES.names():
        family = FAMILIES.get(name)
        attention = (each in family.attention_arguments for each in ("sliding_window", "softcap", "s_aux"))
        is_recurrent = bool(family.recurrent_modules)
        yield f"`{name}`", family.experts is not Family.experts, *attention, is_recurrent, not is_recurrent


def _image_rows() -> Iterator[tuple[str | bool, ...]]:
    for name in VISIONS.names():
        vision = VISIONS.get(name)
        yield f"`{name}`", vision.is_optional, vision.has_grid_positions, ", ".join(vision.refused_engines)


def _table(columns: tuple[str, ...], rows: Iterator[tuple[str | bool, ...]]) -> str:
    lines = (" | ".join(each if isinstance(each, str) else "yes" * each for each in row) for row in (columns, *rows))
    header, *body = (f"| {line} |" for line in lines)
    return "\n".join([header, "|-" * len(columns) + "|", *body])


if __name__ == "__main__":
    sys.stdout.write(manual_page())
