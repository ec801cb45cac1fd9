"""The command line: parse, call, print. Torch is imported only once the arguments are valid."""

import json
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from types import NoneType
from typing import Any, NoReturn, get_args

import yaml
from jsonargparse import ArgumentParser, Namespace
lazy from tqdm.contrib.logging import logging_redirect_tqdm

import clod_torch
from clod_torch.config import EvaluateConfig, FitConfig, PredictConfig, TestConfig, get_field_values
from clod_torch.config.layers import ClassifierLayers
from clod_torch.errors import ClodError
from clod_torch.io.files import read_text, track_reads, wrap_file_errors
lazy from clod_torch.commands.predictions import UnreadableImagesError, print_predictions
lazy from clod_torch.evaluation.tables import print_scores

_CONFIG_CLASSES: dict[str, type] = {
    "fit": FitConfig,
    "test": TestConfig,
    "predict": PredictConfig,
    "evaluate": EvaluateConfig,
}


class _Parser(ArgumentParser):
    """Raises a one-line `ClodError` instead of printing the usage and exiting."""

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise ClodError(" ".join(message.split())) from ex


def _build_parser(command: str | None) -> ArgumentParser:
    """Return the parser, with the settings of `command` only, because adding them is slow."""
    parser = _Parser(prog="clod", description=clod_torch.__doc__, version=clod_torch.__version__)
    subcommands = parser.add_subcommands(dest="command")
    for name, config_class in _CONFIG_CLASSES.items():
        summary = (config_class.__doc__ or "").splitlines()[0]
        subparser = _Parser(description=summary)
        if name == command:
            subparser.add_argument(
                "--config", action="config", help="A YAML file, or a shipped one's name."
            )
            subparser.add_class_arguments(config_class, skip={"images"}, as_group=False)
        if name == "predict":
            subparser.add_argument(
                "images", type=Path, nargs="+", help="Image files, or directories of them."
            )
        subcommands.add_subcommand(name, subparser, help=summary)
    return parser


def _list_shipped_configs() -> dict[str, Path]:
    package_directory = Path(__file__).parent
    directory = package_directory / "configs"
    if not directory.is_dir():  # a source checkout, not a wheel
        directory = package_directory.parent / "configs"
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def _locate_config(name: str) -> str:
    """Return the path of a config file, given its path or a shipped config's name."""
    if Path(name).is_file():
        # The parser's messages for these errors would not name the file.
        with wrap_file_errors(name, "cannot read the config", yaml.YAMLError):
            root_node = yaml.compose(read_text(Path(name)), yaml.SafeLoader)
            if not isinstance(root_node, yaml.MappingNode):
                raise ValueError("it holds no settings")
        return name
    shipped = _list_shipped_configs()
    stem = name.removeprefix("configs/").removesuffix(".yaml")
    if stem not in shipped:
        raise ClodError(f"{name}: no such config file; those shipped are {', '.join(shipped)}")
    return str(shipped[stem])


def _format_class_list(text: str) -> str:
    """Convert `cat,dog` to the list syntax that the parser takes."""
    if text == "null" or text.startswith("["):
        return text
    return json.dumps([name.strip() for name in text.split(",") if name.strip()])


def _join_option_values(argv: Sequence[str]) -> Iterator[str]:
    """Yield `argv` with `--config`, `--classes` and `--classifier.NAME` joined to their values."""
    remaining = list(argv)
    while remaining:
        argument = remaining.pop(0)
        takes_value = argument in ("--config", "--classes") or argument.startswith("--classifier")
        if takes_value and "=" not in argument and remaining and not remaining[0].startswith("--"):
            argument += f"={remaining.pop(0)}"
        if argument.startswith("--config="):
            argument = f"--config={_locate_config(argument.removeprefix('--config='))}"
        if argument.startswith("--classes="):
            argument = f"--classes={_format_class_list(argument.removeprefix('--classes='))}"
        yield argument


def _insert_classifier_resets(
    parser: ArgumentParser, argv: Sequence[str], layers: ClassifierLayers
) -> Iterator[str]:
    """Yield `fit`'s arguments, with flags that reset the settings of each overridden encoder.

    The resets are arguments, not edits of the parsed result, so that `--print_config` shows them.
    """

    def parse_classifier_values(arguments: Sequence[str]) -> dict[str, Any]:
        namespace = parser.parse_args(["fit", *arguments, "--out=."], defaults=False)
        return namespace.fit.as_dict().get("classifier") or {}

    def format_flags(values: dict[str, Any]) -> list[str]:
        return [
            f"--classifier.{name}={value if isinstance(value, str) else json.dumps(value)}"
            for name, value in values.items()
        ]

    for is_config, group in groupby(argv, lambda argument: argument.startswith("--config=")):
        arguments = list(group)
        if is_config:
            for argument in arguments:
                yield argument
                yield from format_flags(layers.add_file(parse_classifier_values([argument])))
        else:
            yield from arguments
            if flags := [flag for flag in arguments if flag.startswith("--classifier")]:
                yield from format_flags(layers.add_flags(parse_classifier_values(flags)))


def _iter_sections(config_class: Any, prefix: str = "") -> Iterator[tuple[Any, str]]:
    """Yield a config dataclass and those nested in it, each with the prefix of its settings."""
    yield config_class, prefix
    for field in fields(config_class):
        if is_dataclass(field.type):
            yield from _iter_sections(field.type, f"{prefix}{field.name}.")


def _check_values_are_set(config_class: type, namespace: Namespace) -> None:
    """Refuse null for a setting whose type excludes it. The parser accepts null for any type."""
    for section_class, prefix in _iter_sections(config_class):
        for field in fields(section_class):
            name = prefix + field.name
            if namespace[name] is None and NoneType not in get_args(field.type):
                raise ClodError(f"the setting {name} has no value: give one, or omit it")


@contextmanager
def _qualify_setting_names(prefix: str) -> Iterator[None]:
    try:
        yield
    except ClodError as error:
        raise ClodError(str(error).replace("the setting ", f"the setting {prefix}", 1)) from error


def _instantiate_section(prefix: str, section_class: type, /, **values: Any) -> Any:
    with _qualify_setting_names(prefix):
        return section_class(**values)


def _instantiate_config(parser: ArgumentParser, namespace: Namespace) -> Any:
    """Return the config of the parsed command. Errors give a setting's dotted name."""
    config_class = _CONFIG_CLASSES[namespace.command]
    _check_values_are_set(config_class, namespace[namespace.command])
    instantiators = [
        (partial(_instantiate_section, prefix), section_class, False)
        for section_class, prefix in _iter_sections(config_class)
    ]
    values = parser.instantiate(namespace, instantiators=instantiators)[namespace.command]
    return config_class(**get_field_values(values, config_class))


def parse_arguments(argv: Sequence[str], *, allow_backbone_module: bool = True) -> tuple[str, Any]:
    """Parse a command line.

    Args:
        argv: The arguments, without the program's name.
        allow_backbone_module: Whether the config may be passed to `fit` with a `backbone=` module.
            If so, `backbone_side` and `backbone_stages` are accepted with any encoder.

    Returns:
        The command's name, and its config.
    """
    argv = list(_join_option_values(argv))
    command = argv[0] if argv else None
    parser = _build_parser(command)
    if command == "fit":
        layers = ClassifierLayers(allow_backbone_module=allow_backbone_module)
        argv = list(_insert_classifier_resets(parser, argv, layers))
    namespace = parser.parse_args(argv)
    config = _instantiate_config(parser, namespace)
    if isinstance(config, FitConfig):
        with _qualify_setting_names("classifier."):
            config.classifier.check_unused_settings(allow_backbone_module=allow_backbone_module)
    return namespace.command, config


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    """Print the package's log messages above any progress bar."""
    logger = logging.getLogger("clod_torch")
    handler = logging.StreamHandler(sys.stderr)
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with logging_redirect_tqdm([logger]):
            yield
    finally:
        logger.removeHandler(handler)


def _run_command(command: str, config: Any) -> None:
    """Call the public function `command`, and print its result."""
    try:
        with _log_to_stderr():
            result = getattr(clod_torch, command)(config)
    except ClodError as error:
        if isinstance(error, UnreadableImagesError):
            print_predictions(error.predictions, config)
        raise
    if command == "predict":
        print_predictions(result, config)
    elif command in ("test", "evaluate"):
        print_scores(result)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default `sys.argv[1:]`, and return the exit status."""
    argv = sys.argv[1:] if argv is None else argv
    try:
        with track_reads():  # config files are inputs of the command
            command, config = parse_arguments(argv, allow_backbone_module=False)
            _run_command(command, config)
    except (ClodError, OSError) as error:
        print(f"clod: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("clod: interrupted; the same command continues from here", file=sys.stderr)
        return 130
    return 0
