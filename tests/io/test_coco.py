import cmath
import math
import tracemalloc

import pytest
from layout_fixtures import CAT, DOG, ImageSpec, make_coco, make_detection, write_file

from clod_torch import ClodError
from clod_torch.data.ids import ImageIndex
from clod_torch.io import coco, results_builder


@pytest.mark.parametrize("degrees", [0, 30, 90, 135, -200])
def test_rotated_box_gives_the_bounds_of_its_corners(tmp_path, degrees):
    contents = make_coco([ImageSpec("a.jpg", [("cat", [30, 40, 130, 80])])])
    contents["annotations"][0] |= {"segmentation": [], "attributes": {"rotation": degrees}}
    (image,) = coco.read_annotations(write_file(tmp_path / "a.json", contents)).images
    rotation = cmath.rect(1, math.radians(degrees))
    corners = [80 + 60j + complex(x, y) * rotation for x in (-50, 50) for y in (-20, 20)]
    xs, ys = [corner.real for corner in corners], [corner.imag for corner in corners]
    assert image.annotation.boxes == [pytest.approx([min(xs), min(ys), max(xs), max(ys)])]


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"image_id": 9}, "image_id 9"),
        ({"category_id": 9}, "category_id 9"),
        ({"bbox": [1, 2, 3]}, "bbox"),
        ({"bbox": [1, 2, 3, None]}, "'None' is not a number"),
    ],
)
def test_invalid_annotation_is_named(tmp_path, change, cause):
    contents = make_coco([ImageSpec("a.jpg")])
    contents["annotations"][1] |= change
    with pytest.raises(ClodError, match=f"a.json.*annotation 2.*{cause}"):
        coco.read_annotations(write_file(tmp_path / "a.json", contents))


def test_results_saved_as_a_data_set_use_its_tables(tmp_path):
    contents = make_coco([ImageSpec("a.jpg", [DOG]), ImageSpec("b.jpg", [CAT])])
    with pytest.raises(ClodError, match="has no 'score'"):
        coco.read_results(write_file(tmp_path / "r.json", contents))
    for annotation in contents["annotations"]:
        annotation["score"] = 0.5
    actual = coco.read_results(write_file(tmp_path / "r.json", contents))
    assert (actual.images, actual.classes) == (["a.jpg", "b.jpg"], ["dog", "cat"])
    assert actual.boxes.tolist() == [DOG[1], CAT[1]]


@pytest.mark.parametrize("image_id, expected", [(5, 1), (5.0, 1), ("5", 1), ("000005", 0)])
def test_coco_id_takes_precedence_over_a_file_number(tmp_path, image_id, expected):
    path = write_file(tmp_path / "r.json", [make_detection(image_id=image_id)])
    (reference,) = coco.read_results(path).images
    assert ImageIndex(["000005", "other"], [1, 5]).find(reference) == expected


def test_large_results_are_read_compactly_and_with_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(results_builder, "_PROGRESS_DELAY_SECONDS", 0)
    record = {"category_id": 3, "bbox": [10.25, 20.5, 30.75, 40.25], "score": 0.875}
    path = tmp_path / "r.json"
    coco.write_records(path, [record | {"image_id": index // 100} for index in range(30_000)])
    tracemalloc.start()
    results = coco.read_results(path)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert results.images[-1] == "image_id:299" and results.boxes[-1].tolist() == [
        10.25,
        20.5,
        41,
        60.75,
    ]
    assert peak_bytes < 3.5 * path.stat().st_size and "30.0k detections" in capsys.readouterr().err


def test_nested_objects_are_not_detections(tmp_path):
    record = make_detection(image_id=1)
    path = write_file(tmp_path / "r.json", [record | {"head": {"bbox": 0, "score": 0}}])
    assert len(coco.read_results(path).scores) == 1
    with pytest.raises(ClodError, match=r"r\.json.*another object"):
        coco.read_results(write_file(path, [record | {"parent": record}]))
