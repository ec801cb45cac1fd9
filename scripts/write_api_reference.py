"""Generate docs/api.md from the signatures and docstrings of the public names.

python scripts/write_api_reference.py
"""

import inspect
import pkgutil
import re
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path

import docstring_parser

import clod_torch
from clod_torch.config import EvaluateConfig, FitConfig, PredictConfig, TestConfig

OUTPUT_PATH = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """\
# API reference

Every public name: [commands](#commands), [classes and functions](#classes-and-functions),
[ops](#ops) and [configs](#configs).
[The tensor API](tensors.md) gives the conventions for images and boxes, with examples.
`scripts/write_api_reference.py` generates this page from the docstrings."""
COMMAND_CONFIGS = {
    "fit": FitConfig,
    "test": TestConfig,
    "predict": PredictConfig,
    "evaluate": EvaluateConfig,
}
#: Documented names outside `clod_torch.__all__` and `clod_torch.ops.__all__`.
OTHER_NAMES = [
    "svm.base.SVM",
    "estimators.LinearSVC",
    "estimators.SVC",
    "training.detector_training.PCAStage",
    "training.detector_training.PartModelStage",
]
#: A class's other methods are internal.
PUBLIC_METHODS = [
    "pretrained",
    "load",
    "from_release5",
    "save",
    "fit",
    "forward",
    "predict",
    "rescore",
    "score_regions",
    "update",
    "compute",
]
DATA_MODULE_METHODS = [
    "prepare_data",
    "train_dataloader",
    "val_dataloader",
    "test_dataloader",
    "predict_dataloader",
]
MAX_SIGNATURE_WIDTH = 100


def join_lines(text):
    return " ".join((text or "").split())


def parse_docstring(member):
    # `inspect.getdoc` would fall back to the docstrings of torch and Lightning.
    return docstring_parser.parse(member.__doc__ or "", docstring_parser.Style.GOOGLE)


def format_signature(name, member):
    """Return a fenced block with the parameters and defaults of `member`, without annotations."""
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(member).parameters.values()
        if parameter.name != "self"
    ]
    text = inspect.Signature(parameters).format(max_width=MAX_SIGNATURE_WIDTH - len(name))
    text = re.sub(r"<function (\w+) at \w+>", r"\1", text)  # a default that is a function
    return f"```text\n{name}{text}\n```"


def format_docstring(member):
    """Yield the Markdown paragraphs of a Google-style docstring."""
    docstring = parse_docstring(member)
    if docstring.description:
        yield docstring.description.strip()
    for section, heading in (("param", "Parameters"), ("attribute", "Attributes")):
        if entries := [entry for entry in docstring.params if entry.args[0] == section]:
            yield f"**{heading}:**"
            yield "\n".join(
                f"- `{entry.arg_name}`: {join_lines(entry.description)}" for entry in entries
            )
    if result := docstring.returns:
        # The parser takes any text before a colon as a type name.
        prefix = f"{result.type_name}: " if result.type_name else ""
        yield f"**Returns:** {join_lines(prefix + result.description)}"
    for error in docstring.raises:
        yield f"**Raises** `{error.type_name}`: {join_lines(error.description)}"


def format_member(relative_name):
    """Yield the paragraphs for a function, or for a class and its public methods."""
    name = f"clod_torch.{relative_name}"
    member = pkgutil.resolve_name(name)
    yield f"### {member.__name__}"
    if member is not clod_torch.ClodError:
        yield format_signature(name, member)
    yield from format_docstring(member)
    is_data_module = member is clod_torch.CLODDataModule
    for method_name in DATA_MODULE_METHODS if is_data_module else PUBLIC_METHODS:
        method = getattr(member, method_name, None)
        if method and method.__module__.startswith("clod_torch"):
            yield format_signature(f"{name}.{method_name}", method)
            yield from format_docstring(method)


def get_field_descriptions(config_class):
    """Return each field's description, from the docstrings of the class and its bases."""
    return {
        parameter.arg_name: join_lines(parameter.description)
        for base in reversed(config_class.__mro__[:-1])
        for parameter in parse_docstring(base).params
    }


def format_default(field):
    if field.default_factory is not MISSING:
        return f"`{field.default_factory()!r}`"
    return "required" if field.default is MISSING else f"`{field.default!r}`"


def format_config(config_class, prefix, usage):
    """Yield the paragraphs for a config dataclass whose setting names start with `prefix`."""
    descriptions = get_field_descriptions(config_class)
    rows = ["| setting | default | description |", "| --- | --- | --- |"]
    for field in fields(config_class):
        if is_dataclass(field.type):
            link = f"[`{field.type.__name__}`](#{field.type.__name__.lower()})"
            rows.append(f"| `{prefix}{field.name}` | | A {link}. |")
        else:
            description = descriptions[field.name]
            rows.append(f"| `{prefix}{field.name}` | {format_default(field)} | {description} |")
    yield f"### {config_class.__name__}"
    yield f"{usage} {join_lines(parse_docstring(config_class).description)}"
    yield "\n".join(rows)


def iter_sections(config_class, prefix=""):
    """Yield each nested config dataclass, with the prefix of its setting names."""
    for field in fields(config_class):
        if is_dataclass(field.type):
            section_prefix = f"{prefix}{field.name}."
            yield field.type, section_prefix
            yield from iter_sections(field.type, section_prefix)


def format_configs():
    yield (
        "These keyword-only dataclasses are in `clod_torch.config`. A setting's dotted name is its "
        "flag on the command line, and its path in a YAML file."
    )
    section_prefixes = {}
    for command, config_class in COMMAND_CONFIGS.items():
        yield from format_config(config_class, "", f"For `{command}`.")
        section_prefixes.update(iter_sections(config_class))
    for config_class, prefix in section_prefixes.items():
        yield from format_config(config_class, prefix, f"Section `{prefix[:-1]}`.")


def format_page():
    top_level_names = sorted({*clod_torch.__all__} - {"ops", *COMMAND_CONFIGS}, key=str.lower)
    names_by_heading = {
        "Commands": COMMAND_CONFIGS,
        "Classes and functions": top_level_names + OTHER_NAMES,
        "Ops": [f"ops.{name}" for name in sorted(clod_torch.ops.__all__, key=str.lower)],
    }
    yield INTRODUCTION
    for heading, names in names_by_heading.items():
        yield f"## {heading}"
        for name in names:
            yield from format_member(name)
    yield "## Configs"
    yield from format_configs()


if __name__ == "__main__":
    OUTPUT_PATH.write_text("\n\n".join(format_page()) + "\n", encoding="utf-8")
