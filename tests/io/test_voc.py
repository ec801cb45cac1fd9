import pytest
from layout_fixtures import format_xml

from clod_torch import ClodError
from clod_torch.io import voc
from clod_torch.structures import ImageSize

OBJECT = (
    "<object><name>{}</name>"
    "<bndbox><xmin>{}</xmin><ymin>2</ymin><xmax>9</xmax><ymax>8</ymax></bndbox></object>"
)


def test_read_annotation_accepts_every_saved_form(reference_data):
    paths = sorted((reference_data / "as-saved" / "annotations").iterdir())
    assert len(paths) > 10
    for path in paths:
        if path.name.startswith("refuse-"):
            with pytest.raises(ClodError, match=path.name):
                voc.read_annotation(path)
            continue
        actual = voc.read_annotation(path)
        assert actual.names == ["person", "bicycle"], path
        assert actual.boxes == [[20, 10, 70, 100], [39, 54, 140, 118]], path
        assert not any(instance.difficult for instance in actual.objects), path
        assert actual.size in (None, ImageSize(120, 160)), path


@pytest.mark.parametrize(
    "text, cause",
    [
        ('<!DOCTYPE a [<!ENTITY e "cat">]><annotation>' + OBJECT.format("&e;", 1), "entity"),
        ("<annotation>" + OBJECT.format("cat", "nan"), "'nan' is not a number"),
        ("<annotation>" + OBJECT.format("cat", "1,5"), "'1,5' is not a number"),
        ("<annotation>" + OBJECT.format(" ", 1), "no <name>"),
        ("<annotation><object>", "mismatch"),
        (f"<annotation><objects>{OBJECT.format('cat', 1)}</objects>", "<bndbox> elements"),
    ],
)
def test_read_annotation_names_the_file_and_the_cause(tmp_path, text, cause):
    (tmp_path / "bad.xml").write_text(text + "</annotation>")
    with pytest.raises(ClodError, match=f"bad.xml.*{cause}"):
        voc.read_annotation(tmp_path / "bad.xml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "iso-8859-1"])
def test_read_annotation_uses_the_declared_encoding(tmp_path, encoding):
    declaration = f'<?xml version="1.0" encoding="{encoding.removesuffix("-sig")}"?>\r\n'
    text = f"{declaration}<annotation>{OBJECT.format(' Café  Table', 0)}</annotation>"
    (tmp_path / "a.xml").write_bytes(text.encode(encoding))
    actual = voc.read_annotation(tmp_path / "a.xml")
    assert (actual.names, actual.boxes) == (["café table"], [[-1, 1, 9, 8]])


def test_read_annotation_encloses_a_rotated_box(tmp_path):
    attribute = "<attribute><name>rotation</name><value>270.0</value></attribute>"
    text = format_xml([("cat", [30, 40, 130, 80])])
    text = text.replace("</object>", f"<attributes>{attribute}</attributes></object>")
    (tmp_path / "a.xml").write_text(text)
    assert voc.read_annotation(tmp_path / "a.xml").boxes == [pytest.approx([60, 10, 100, 110])]


def test_read_annotation_refuses_a_file_past_the_limit(tmp_path):
    with (tmp_path / "large.xml").open("wb") as file:
        file.truncate(600 << 20)
    with pytest.raises(ClodError, match=r"large\.xml.*limit"):
        voc.read_annotation(tmp_path / "large.xml")


def test_results_path_stays_inside_its_directory(tmp_path):
    names = ["../up", "a/b", "50%", "x_det_y_z"]
    paths = [voc.get_results_path(tmp_path, "detection", name) for name in names]
    assert {path.parent for path in paths} == {tmp_path}
    assert list(map(voc.parse_results_class, paths)) == names
