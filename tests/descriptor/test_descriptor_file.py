import codecs
from pathlib import Path

import pytest

import cudnn_attn as ca

from .test_descriptor import BIASED, CHANGES

# Format version 1, as users have it on disk. This text must load for ever.
VERSION_1 = """\
# A comment, with an accent: café
format_version = 1
b = 2
h = 32
hg = 8
s_q = 4096
s_kv = 4096
d = 128
attn_scale = 1e-1
is_training = false
mask_type = "causal"
"""
MEANING = ca.FADescriptor(
    b=2,
    h=32,
    hg=8,
    s_q=4096,
    s_kv=4096,
    d=128,
    attn_scale=0.1,
    is_training=False,
    mask_type="causal",
)


def load(tmp_path, data):
    path = tmp_path / "model.toml"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return ca.FADescriptor.from_file(path)


@pytest.mark.parametrize(
    "data",
    [
        VERSION_1,
        VERSION_1.replace("\n", "\r\n"),
        VERSION_1.replace("\n", "\r"),
        codecs.BOM_UTF8 + VERSION_1.encode(),
        VERSION_1.replace("\n", "\r\n").encode("utf-16"),
        VERSION_1.encode("cp1252"),
        VERSION_1.replace(" ", "\N{NO-BREAK SPACE}"),
        VERSION_1.upper(),
        VERSION_1.title(),
        VERSION_1.replace("format_version = 1\n", ""),
    ],
)
def test_loads_however_it_was_saved_or_typed(tmp_path, data):
    assert load(tmp_path, data) == MEANING


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("mask_type", "mask_typ", r"unknown field 'mask_typ' \(did you mean 'mask_type'\?\)"),
        ("s_kv", "skv", "did you mean 's_kv'"),
        ('"causal"', '"casual"', "did you mean 'causal'"),
        ('"causal"', "causal", "not valid TOML.*mask_type = causal"),
        ("d = 128\n", "", "missing fields: d"),
        ("h = 32", "h = 32\nH = 16", "not valid TOML.*H = 16"),
        ("version = 1", "version = 2", "format_version.*newer"),
        ("b = 2", 'b = "two"', "b: expected an integer"),
    ],
)
def test_mistake_is_named_with_its_file(tmp_path, old, new, message):
    with pytest.raises(ca.InvalidInputError, match=f"model.toml: .*{message}"):
        load(tmp_path, VERSION_1.replace(old, new))


@pytest.mark.parametrize("name", CHANGES)
def test_round_trip_keeps_each_field_as_given(tmp_path, name):
    desc = ca.FADescriptor(**BIASED | {"mask_b": 1} | {name: CHANGES[name]})
    desc.to_file(tmp_path / "saved.toml")
    assert repr(ca.FADescriptor.from_file(tmp_path / "saved.toml")) == repr(desc)
    assert [path.name for path in tmp_path.iterdir()] == ["saved.toml"]


def test_file_of_several(tmp_path):
    path = tmp_path / "all.toml"
    ca.save_descriptors(path)
    assert ca.load_descriptors(path) == []
    descs = [MEANING, ca.FADescriptor(**BIASED)]
    ca.warm(descs, device="cpu")
    ca.save_descriptors(path)
    assert ca.load_descriptors(path) == sorted(descs)
    with pytest.raises(ca.InvalidInputError, match="load_descriptors"):
        ca.FADescriptor.from_file(path)
    path.write_text(path.read_text().replace("hg =", "gh ="))
    with pytest.raises(ca.InvalidInputError, match="descriptor 2: unknown field 'gh'"):
        ca.load_descriptors(path)


def test_failed_write_names_the_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"missing/a\.toml"):
        MEANING.to_file(Path(tmp_path, "missing", "a.toml"))
