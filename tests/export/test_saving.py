"""Saving a bundle: the folder is old or new at every moment, and holds on to what is not kgen's."""

import json
import os
import shutil

import pytest

import kgen as kg
from kgen.export.reading import read_bundle
from tests.export.test_hosts import STORED, add, smear


def contents(folder):
    return {path.name: path.read_bytes() if path.is_file() else None for path in folder.iterdir()}


def as_a_host_sees_it(folder):
    """The signature and the code of each dispatch, read with no check, as by a host that knows no digests."""
    manifest = json.loads((folder / "smear.json").read_bytes())
    plans = [manifest, *manifest["variants"]]
    return manifest["signature"], [(folder / d["file"]).read_bytes() for plan in plans for d in plan["dispatches"]]


@pytest.mark.parametrize("target", ["wgsl", "spirv"])
def test_a_save_that_is_killed_at_any_step_leaves_the_old_bundle_or_the_new(tmp_path, monkeypatch, target):
    folder, program = tmp_path / "bundle", kg.compile(add, name="smear", target=target, variants=["x4"])
    if target == "wgsl":
        shutil.copytree(STORED.parent, folder)
    else:
        kg.compile(smear, target=target).save(folder)
    old, moments, replace = as_a_host_sees_it(folder), [], os.replace

    def copy_and_replace(*paths):
        moments.append(shutil.copytree(folder, tmp_path / f"before{len(moments)}"))
        replace(*paths)
        moments.append(shutil.copytree(folder, tmp_path / f"after{len(moments)}"))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_and_replace)
        paths = program.save(folder)
    new = as_a_host_sees_it(folder)
    assert sorted(folder.iterdir()) == sorted(paths)
    seen = [as_a_host_sees_it(moment) for moment in moments]
    assert old in seen and new in seen and all(state in (old, new) for state in seen)
    for moment in moments:
        read_bundle(moment / "smear.json")
        program.save(moment)
        assert contents(moment) == contents(folder)


@pytest.mark.parametrize(
    ("target", "file", "content"),
    [
        ("wgsl", "add.json", b'{"my": "settings"}'),
        ("wgsl", "add.json", b"not even JSON"),
        ("wgsl", "add.0.wgsl", b"fn mine() {}"),
        ("wgsl", "add.d.ts", b"export const mine: number;"),
        ("glsl", "add.0.comp", b"#version 450\nvoid main() {}"),
        ("spirv", "add.0.spv", b"\x03\x02\x23\x07\x00\x03\x01\x00\x0b\x00\x08\x00"),
    ],
)
def test_a_file_of_the_user_s_is_not_replaced(tmp_path, target, file, content):
    (tmp_path / file).write_bytes(content)
    with pytest.raises(kg.CompileError, match=f"{file} was not written by kgen"):
        kg.compile(add, target=target).save(tmp_path, host="js" if target == "wgsl" else None)
    assert contents(tmp_path) == {file: content}


def test_only_kgen_s_own_shaders_of_this_language_are_cleared(tmp_path):
    kg.compile(smear, name="add", target="glsl").save(tmp_path)
    kg.compile(smear, name="add.1").save(tmp_path)
    (tmp_path / "add.1.wgsl").write_text("fn mine() {}")
    before = contents(tmp_path).keys()
    kg.compile(add).save(tmp_path)
    assert contents(tmp_path).keys() == before | {"add.0.wgsl"}


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:200], lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n")],
    ids=["emptied", "cut short", "saved on Windows"],
)
def test_a_damaged_bundle_can_be_saved_again(tmp_path, damage):
    paths = kg.compile(add).save(tmp_path, host="js")
    whole = contents(tmp_path)
    for path in paths:
        path.write_bytes(damage(path.read_bytes()))
    kg.compile(add).save(tmp_path, host="js")
    assert contents(tmp_path) == whole


def test_an_earlier_module_never_keeps_the_old_kernel(tmp_path):
    kg.compile(smear, name="add").save(tmp_path / "again", host="js")
    kg.compile(add).save(tmp_path / "again")
    kg.compile(add).save(tmp_path / "fresh", host="js")
    assert contents(tmp_path / "again") == contents(tmp_path / "fresh")
    kg.compile(add, "i64[N], i64[N]", features=["i64"]).save(tmp_path / "again")
    assert contents(tmp_path / "again").keys() == {"add.json", "add.0.wgsl"}
