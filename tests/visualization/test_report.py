import shutil
from html.parser import HTMLParser

from helpers import load_samples, make_noisy_detections, run_cli

from clod_torch.data.results import write_detections
from clod_torch.io.voc import write_annotation


def copy_with_class_names(dataset, root, class_names):
    shutil.copytree(dataset, root)
    for sample in load_samples(dataset):
        names = [class_names[label] for label in sample.target["labels"]]
        objects = list(zip(names, sample.target["boxes"].tolist(), strict=True))
        write_annotation(root / "Annotations" / f"{sample.id}.xml", objects, sample.size)


def write_noisy_detections(path, samples, class_names):
    sizes = [sample.size for sample in samples]
    options = {"sizes": sizes, "classes": class_names, "category_ids": [1, 2, 3]}
    write_detections(path, "coco", samples, make_noisy_detections(samples), **options)


def parse_html(path):
    """Return each element's (tag, attributes), and the text nodes."""
    elements, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: elements.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(path.read_text())
    return elements, texts


def test_report_is_self_contained_and_escapes_class_names(dataset_root, config_path, tmp_path):
    class_names = ["<script>x</script>", "a & b", "../é"]
    root, results_path = tmp_path / "voc", tmp_path / "detections.json"
    copy_with_class_names(dataset_root, root, class_names)
    write_noisy_detections(results_path, load_samples(dataset_root), class_names)
    options = {"config": config_path, "data__root": root, "detections": results_path}
    assert run_cli("fit", **options, out=tmp_path / "run", test=True) == 0

    elements, texts = parse_html(tmp_path / "run" / "report.html")
    assert set(class_names) <= set(texts)
    assert {"Missed objects", "Worst false positives"} <= set(texts)
    assert not {"script", "link"} & {tag for tag, _ in elements}
    assert sum("-curve-" in attributes.get("id", "") for _, attributes in elements) == 6
    image_urls = [attributes["src"] for tag, attributes in elements if tag == "img"]
    assert len(image_urls) >= 16
    assert all(url.startswith("data:image/jpeg") for url in image_urls)
