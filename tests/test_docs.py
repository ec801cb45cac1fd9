"""The manual's code blocks run, and its names and links resolve."""

import ast
import inspect
import json
import pkgutil
import re
import shlex
import shutil
from dataclasses import fields, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import timm
import torch
import torchvision
import yaml
from helpers import ROOT, TINY_SETTINGS, make_random_image
from torch import nn
from torch.distributed.run import get_args_parser
from torchvision.transforms.functional import to_pil_image

import clod_torch
from clod_torch import cli
from clod_torch.config import DataConfig, EvaluateConfig, FitConfig, PredictConfig, TestConfig
from clod_torch.data.synthetic import generate_dataset

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES_AND_CHANGELOG = [*PAGES, ROOT / "CHANGELOG.md"]
COMMAND_CONFIGS = FitConfig, TestConfig, PredictConfig, EvaluateConfig
FENCED_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
FLAG = re.compile(r"(?<![\w-])--[A-Za-z][\w.-]*\w")

#: The commands that are checked but not run, as patterns, with the reason.
UNRUNNABLE_COMMANDS = {
    r"^python3 -m venv |^pip install ": "needs the network; test_packaging.py installs the package",
    r"^(pytest|ruff|mypy|lint-imports|\.ci/run)\b": "would run the checks recursively",
    r"^git clone ": "needs the network; `example_directory` has a generated data set in its layout",
    r"^sbatch ": "needs SLURM",
    r"^python scripts/(?!write_api_reference)": "needs VOC2007 or a GPU, and minutes to hours",
    r"^python scripts/write_api_reference": "would modify the checkout",
    r" --data\.root VOC\b": "needs VOC2007, and hours",
}
#: The synthetic classes get VOC names, because the pages also use the pretrained model on them.
VOC_NAMES = {"fish": "car", "house": "person", "vase": "horse"}
TINY_ENCODER_SETTINGS = {
    "fisher": {"fisher_words": 4, "fisher_sizes": [12], "colour_sizes": [16]},
    "bag_of_words": {"words": 128, "shortlist": 32, "sift_sizes": [12], "lbp_sizes": [12]},
    "backbone": {"backbone_side": 64},
}


class CodeBlock(NamedTuple):
    language: str
    source: str


def get_page_id(page):
    return page.stem


def read_code_blocks(page):
    return [CodeBlock(*groups) for groups in FENCED_BLOCK.findall(page.read_text())]


def read_prose(page):
    return FENCED_BLOCK.sub("", page.read_text())


def read_inline_code(page):
    return re.findall(r"`([^`]+)`", read_prose(page))


def split_commands(source):
    """Yield the argv of each command in a shell block, without a virtual environment's prefix."""
    for line in source.replace("\\\n", " ").splitlines():
        for command in line.split("&&"):
            if argv := shlex.split(command, comments=True):
                yield [argv[0].removeprefix(".venv/bin/"), *argv[1:]]


def get_clod_arguments(argv):
    """Return the arguments that `argv` passes to the CLI, or None if it runs another program."""
    match argv:
        case ["clod", *arguments] | ["python", "train.py", *arguments]:
            return arguments
        case ["torchrun", *arguments]:
            options = get_args_parser().parse_args(arguments)
            assert options.module and options.training_script == "clod_torch"
            return options.training_script_args
    return None


def list_script_flags(path):
    source_paths = [path] if path.is_file() else path.rglob("*.py")
    source = "".join(source_path.read_text() for source_path in source_paths)
    return set(re.findall(r'add_argument\(\s*"(--[\w.-]+)"', source))


def iter_setting_names(config_class, prefix=""):
    for field in fields(config_class):
        yield prefix + field.name
        if is_dataclass(field.type):
            yield from iter_setting_names(field.type, f"{prefix}{field.name}.")


SETTING_NAMES = {
    name for config_class in COMMAND_CONFIGS for name in iter_setting_names(config_class)
}
CLI_FLAGS = {f"--{name}" for name in [*SETTING_NAMES, "config", "print_config", "help", "version"]}


def check_unrunnable_command(argv):
    """Parse a CLI command. For any other, check its repository paths and a script's flags."""
    if (arguments := get_clod_arguments(argv)) is not None:
        cli.parse_arguments(arguments)
    paths = [ROOT / argument for argument in argv if re.match(r"(scripts|tests|\.ci)/", argument)]
    assert all(path.exists() for path in paths), argv
    if argv[0] == "python":
        script_path = ROOT / argv[1]
        known_flags = list_script_flags(script_path)
        if script_path.stem in ("tables", "approximation_cost"):  # these forward flags to the CLI
            known_flags |= CLI_FLAGS
        assert set(FLAG.findall(shlex.join(argv))) <= known_flags, argv


def run_shell_command(argv):
    command = shlex.join(argv)
    if any(re.search(pattern, command) for pattern in UNRUNNABLE_COMMANDS):
        check_unrunnable_command(argv)
        return
    arguments = get_clod_arguments(argv)
    assert arguments is not None, f"{command} is neither a CLI command nor in UNRUNNABLE_COMMANDS"
    assert cli.main(arguments) == 0, command


def run_page(page, namespace):
    """Run a page's blocks in order. The Python blocks share `namespace`."""
    for language, source in read_code_blocks(page):
        if language == "python":
            exec(compile(source, f"<block of {page.name}>", "exec"), namespace)
        elif language in ("sh", "bash"):
            for argv in split_commands(source):
                run_shell_command(argv)


def override_settings(config, overrides):
    """Return a copy of the dataclass `config`, with the nested dict `overrides` applied."""
    changes = {}
    for name, value in overrides.items():
        current = getattr(config, name)
        if is_dataclass(current):
            changes[name] = override_settings(current, value)
        else:
            changes[name] = tuple(value) if isinstance(current, tuple) else value
    return replace(config, **changes)


def get_tiny_fit_settings(config, has_backbone_module):
    encoder = "backbone" if has_backbone_module else config.classifier.resolved_encoder
    common_names = "codebook_samples", "kmeans_iterations", "max_examples", "folds"
    classifier = {name: TINY_SETTINGS["classifier"][name] for name in common_names}
    detector = TINY_SETTINGS["detector"]
    return {
        # With the size of `dataset_root` and no hold-out, the demo reuses the cached DPMs.
        "data": {"synthetic": min(config.data.synthetic, 84)},
        "detector": detector | {"training": detector["training"] | {"spare": 0.0}},
        "classifier": classifier | TINY_ENCODER_SETTINGS[encoder],
        "rescorer": TINY_SETTINGS["rescorer"],
    }


def run_with_tiny_settings(command, cache_directory, config, *args, **kwargs):
    """Run `command` in this process. tests/engine/test_distributed.py covers multiple processes."""
    trainer = TINY_SETTINGS["trainer"] | {"devices": 1}
    overrides = {"cache": {"dir": cache_directory}, "trainer": trainer}
    if isinstance(config, FitConfig):
        overrides |= get_tiny_fit_settings(config, "backbone" in kwargs)
    return command(override_settings(config, overrides), *args, **kwargs)


class FixedBoxDetector(nn.Module):
    """Replaces a downloaded torchvision detector: two boxes, with COCO's person and car labels."""

    def __init__(self, weights):
        super().__init__()

    def forward(self, images):
        boxes = torch.tensor([[10.0, 10.0, 90.0, 70.0], [60.0, 50.0, 160.0, 140.0]])
        labels = torch.tensor([1, 3])
        return [
            {"boxes": boxes, "scores": image.mean((1, 2))[:2], "labels": labels} for image in images
        ]


def make_results_records(root):
    """Return COCO results with each ground-truth box under every class, with random scores."""
    data = clod_torch.CLODDataModule(DataConfig(root=root))
    batches = [*data.test_dataloader(), *data.train_dataloader()]  # the test ids come first
    targets = [target for _, batch in batches for target in batch]
    generator = torch.Generator().manual_seed(0)
    return [
        {
            "image_id": path.stem,
            "category_id": category_id,
            "category_name": name,
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": torch.rand((), generator=generator).item(),
        }
        for path, target in zip(sorted(root.glob("JPEGImages/*.jpg")), targets, strict=True)
        for x1, y1, x2, y2 in target["boxes"].tolist()
        for category_id, name in enumerate(VOC_NAMES.values(), 1)
    ]


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """The input files that the pages name."""
    directory = tmp_path_factory.mktemp("examples")
    root = directory / "photos"
    generate_dataset(root, 30)
    for path in root.glob("Annotations/*.xml"):
        text = re.sub("|".join(VOC_NAMES), lambda match: VOC_NAMES[match[0]], path.read_text())
        path.write_text(text)
    tutorial_root = shutil.copytree(root, directory / "BCCD_Dataset" / "BCCD")
    shutil.copy(next(root.glob("JPEGImages/*")), tutorial_root / "JPEGImages/BloodImage_00007.jpg")
    image_paths = sorted(root.glob("JPEGImages/*.jpg"))
    shutil.copy(image_paths[0], directory / "photo.jpg")
    (directory / "boxes.json").write_text(json.dumps(make_results_records(root)))
    (directory / "negatives").mkdir()
    for seed in range(4):
        to_pil_image(make_random_image(120, 150, seed)).save(directory / f"negatives/{seed}.png")
    (directory / "mine.yaml").write_text("classifier:\n  margin: 0.1\n")
    return directory


@pytest.fixture
def working_directory(example_directory, config_path, tmp_path, monkeypatch):
    """A copy of the examples as the current directory, with tiny settings and no downloads."""
    directory = shutil.copytree(example_directory, tmp_path / "working")
    monkeypatch.chdir(directory)
    cache_directory = Path(yaml.safe_load(config_path.read_text())["cache"]["dir"])
    for name in ("fit", "test", "predict"):
        command = partial(run_with_tiny_settings, getattr(clod_torch, name), cache_directory)
        monkeypatch.setattr(clod_torch, name, command)
    create_model = timm.create_model

    def create_random_transformer(name, pretrained=False, **options):
        return create_model("test_vit", pretrained=False, **options)

    monkeypatch.setattr(timm, "create_model", create_random_transformer)
    detection_models = torchvision.models.detection
    monkeypatch.setattr(detection_models, "ssdlite320_mobilenet_v3_large", FixedBoxDetector)
    return directory


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.stem != "tensors" and read_code_blocks(page)],
    ids=get_page_id,
)
def test_page_blocks_run(page, working_directory):
    run_page(page, {})


def test_tensor_page_trains_accurate_svm(working_directory, dataset_root, run_directory):
    demo_directory = shutil.copytree(run_directory, working_directory / "runs" / "demo")
    shutil.copytree(dataset_root, demo_directory / "synthetic")
    namespace = {}
    run_page(ROOT / "docs" / "tensors.md", namespace)
    assert namespace["svm"].report.converged
    assert namespace["accuracy"] > 0.7


def test_slurm_script_arguments_parse():
    source = (ROOT / "scripts" / "fit.sbatch").read_text()
    ((_, _, *arguments),) = split_commands(re.sub(r"\$SLURM_\w+", "2", source))
    command, config = cli.parse_arguments(arguments)
    assert (command, config.trainer.num_nodes) == ("fit", 2)


@pytest.mark.parametrize("page", PAGES_AND_CHANGELOG, ids=get_page_id)
def test_named_flags_and_settings_exist(page):
    spans = read_inline_code(page)
    flags = {flag for span in spans for flag in FLAG.findall(span)}
    assert flags - CLI_FLAGS - list_script_flags(ROOT / "scripts") == set()
    sections = "|".join({name.split(".")[0] for name in SETTING_NAMES if "." in name})
    # A setting's name, optionally with a value; `data.yaml` is a file.
    pattern = re.compile(rf"((?:{sections})\.(?!yaml)[\w.]+)(?:[: ].*)?")
    settings = {match[1] for span in spans if (match := pattern.fullmatch(span))}
    assert settings - SETTING_NAMES == set()


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_named_modules_and_paths_exist(page):
    for span in read_inline_code(page):
        if match := re.fullmatch(r"(?:clod_torch\.|(?=ops\.))([\w.]+)(\(.*\))?", span):
            pkgutil.resolve_name(f"clod_torch.{match[1]}")
        elif re.fullmatch(r"(clod_torch|configs|scripts|tests)/[\w./-]*", span):
            assert (ROOT / span).exists(), span


def list_anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES_AND_CHANGELOG, ids=get_page_id)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!https?://)([^)\s]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link


def test_readme_links_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def read_documented_parameters():
    """Return the parameter names of each signature in api.md, by qualified name."""
    parameters = {}
    for _, signature in read_code_blocks(ROOT / "docs" / "api.md"):
        name, _, argument_list = signature.strip().partition("(")
        arguments = ast.parse(f"def f({argument_list}: ...").body[0].args
        nodes = [*arguments.posonlyargs, *arguments.args, arguments.vararg]
        nodes += [*arguments.kwonlyargs, arguments.kwarg]
        parameters[name] = [node.arg for node in nodes if node]
    return parameters


def test_api_reference_covers_public_names():
    expected = {f"clod_torch.{name}" for name in clod_torch.__all__ if name != "ops"}
    expected |= {f"clod_torch.ops.{name}" for name in clod_torch.ops.__all__}
    expected.remove("clod_torch.ClodError")  # has a heading, but no signature
    assert expected - read_documented_parameters().keys() == set()
    assert "cloderror" in list_anchors(ROOT / "docs" / "api.md")
    assert SETTING_NAMES - set(read_inline_code(ROOT / "docs" / "api.md")) == set()


def test_api_reference_matches_signatures():
    for name, documented in read_documented_parameters().items():
        signature = inspect.signature(pkgutil.resolve_name(name))
        assert documented == [key for key in signature.parameters if key != "self"], name
