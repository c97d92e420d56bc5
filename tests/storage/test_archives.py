import io
import shutil
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import webdataset
from builders import TINY, encoded, put, scene, snapshot, stored, stored_planes, write_scenes, write_tar
from hypothesis import given
from hypothesis import strategies as st
from labelmill import jobs
from labelmill.jobs import UserError
from labelmill.storage.location import Location
from labelmill.storage.shards import read_spans, write_shard
from labelmill.storage.sources.archives import File, members

contents = st.dictionaries(
    st.from_regex(r"([a-zé.]{1,60}/){0,2}[a-z]{1,90}", fullmatch=True), st.binary(max_size=1100), min_size=1, max_size=6
)
forms = st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])


def samples(numbers, mask_suffix=".mask.png"):
    pairs = [
        ((f"s.{n}.jpg", encoded(scene(n)[0], "JPEG")), (f"s.{n}{mask_suffix}", encoded(scene(n)[1]))) for n in numbers
    ]
    return [member for pair in pairs for member in pair]


def assert_masks(dataset, numbers):
    masks = stored_planes(dataset)
    assert sorted(masks) == [f"s.{n}.jpg" for n in numbers]
    assert all(np.array_equal(masks[f"s.{n}.jpg"], scene(n)[1]) for n in numbers)


@given(contents, forms, st.sampled_from(["tar", "tar.gz", "tar.xz"]))
def test_the_index_of_any_tar_gives_its_members(files, form, suffix):
    with tempfile.TemporaryDirectory() as folder:
        path = write_tar(Path(folder, f"a.{suffix}"), files, f"w:{suffix[4:]}", form)
        assert {file.member: file.read() for file in members(File(str(path), 0, 0))} == files


@given(contents, forms, st.data())
def test_a_tar_cut_anywhere_before_its_end_is_refused(files, form, data):
    with tempfile.TemporaryDirectory() as folder:
        path = write_tar(Path(folder, "a.tar"), files, form=form)
        last = members(File(str(path), 0, 0))[-1]
        end = last.offset + -(-last.size // 512) * 512
        cut = data.draw(st.integers(0, end) | st.integers(0, end // 512).map(lambda blocks: 512 * blocks))
        path.write_bytes(path.read_bytes()[:cut])
        with pytest.raises(UserError, match=r"a\.tar"):
            members(File(str(path), 0, 0))


@given(st.lists(st.binary(max_size=1100), max_size=8), st.data())
def test_our_tars_are_what_tarfile_writes_and_any_spans_read_back(blobs, data):
    with tempfile.TemporaryDirectory() as folder:
        with write_shard(Location(folder), "ours.tar") as shard:
            spans = [shard.add(f"{n}.bin", blob) for n, blob in enumerate(blobs)]
        theirs = write_tar(
            Path(folder, "theirs.tar"), [(f"{n}.bin", b) for n, b in enumerate(blobs)], form=tarfile.USTAR_FORMAT
        )
        assert Path(folder, "ours.tar").read_bytes() == theirs.read_bytes()[: shard.size]
        order = data.draw(st.lists(st.sampled_from(range(len(blobs))))) if blobs else []
        assert list(read_spans(Location(folder), [spans[n] for n in order])) == [blobs[n] for n in order]


def test_a_bad_header_is_not_taken_for_the_end(tmp_path):
    path = write_tar(tmp_path / "a.tar", samples(range(4)))
    with tarfile.open(path) as tar:
        header = tar.getmembers()[4].offset
    data = bytearray(path.read_bytes())
    data[header + 3] ^= 1
    path.write_bytes(data)
    with pytest.raises(UserError, match=r"a\.tar: it is cut short or corrupt"):
        jobs.pack(path, tmp_path / "set")


def test_img2dataset_output_is_indexed_without_a_copy_and_trains(sets, tmp_path):
    (tmp_path / "web").mkdir()
    images = {f"{n // 3:05d}{n:04d}": encoded(scene(n)[0], "JPEG") for n in range(6)}
    for shard in ("00000", "00001"):
        put(tmp_path / f"web/{shard}_stats.json", "{}")
        with webdataset.TarWriter(str(tmp_path / f"web/{shard}.tar")) as sink:
            for key in (key for key in images if key.startswith(shard)):
                sink.write({"__key__": key, "jpg": images[key], "txt": "a caption", "json": {"url": "x"}})
    for name, source in {"folder": "web", "braces": "web/{00000..00001}.tar"}.items():
        assert jobs.pack(tmp_path / source, tmp_path / name)["images_lie_in"] == [str(tmp_path / "web")]
        assert stored(tmp_path / name, "image") == {f"{key}.jpg": data for key, data in images.items()}
        assert not list((tmp_path / name).rglob("*.tar"))
    run = jobs.train(labeled=sets.labeled, unlabeled=tmp_path / "braces", out=tmp_path / "run", steps=4, settings=TINY)
    assert run["unlabeled_images"]["seen"] == 6
    assert jobs.label(tmp_path / "run", tmp_path / "braces", tmp_path / "labels")["images"] == 6

    jobs.pack(tmp_path / "web", tmp_path / "copy", copy=True)
    shutil.rmtree(tmp_path / "web")
    assert jobs.inspect(tmp_path / "copy", verify=True)["images"] == 6


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "tar.bz2"])
@pytest.mark.parametrize("mask_suffix", [".mask.png", ".png", ".seg"])
def test_unsorted_tars_keep_each_mask_with_its_image(tmp_path, suffix, mask_suffix):
    everything = samples(range(6), mask_suffix)
    shuffled = [everything[n] for n in np.random.default_rng(0).permutation(12)]
    write_tar(tmp_path / f"in/0.{suffix}", shuffled[:7], f"w:{suffix[4:]}")
    write_tar(tmp_path / f"in/1.{suffix}", shuffled[7:], f"w:{suffix[4:]}")
    result = jobs.pack(tmp_path / "in", tmp_path / "set", shard_size=4)
    assert_masks(tmp_path / "set", range(6))
    assert bool(result["images_lie_in"]) == (suffix == "tar")
    assert jobs.inspect(tmp_path / "set", verify=True)["verified"]


def test_masks_that_need_mapping_are_copied_and_the_images_stay(tmp_path):
    jobs.pack(write_tar(tmp_path / "a.tar", samples(range(3))), tmp_path / "set", map={2: 1})
    assert all(
        np.array_equal(mask, scene(int(name[2]))[1] > 0) for name, mask in stored_planes(tmp_path / "set").items()
    )
    with tarfile.open(tmp_path / "set/shards/000000.tar") as tar:
        assert [name.partition(".")[2] for name in tar.getnames()] == ["mask.png"] * 3
    assert jobs.inspect(tmp_path / "set", verify=True)["verified"]


def test_half_a_sample_is_refused_by_name(tmp_path):
    with pytest.raises(UserError, match=r"no mask.*s\.2\.jpg"):
        jobs.pack(write_tar(tmp_path / "a.tar", samples(range(3))[:-1]), tmp_path / "set")


def test_shards_that_reuse_keys_hide_nothing(tmp_path):
    for shard in range(2):
        write_tar(
            tmp_path / f"in/{shard}.tar",
            {"0.jpg": encoded(scene(shard)[0], "JPEG"), "0.mask.png": encoded(scene(shard)[1])},
        )
    jobs.pack(tmp_path / "in", tmp_path / "set")
    masks = stored_planes(tmp_path / "set")
    assert [np.array_equal(masks[name], scene(n)[1]) for n, name in enumerate(["0.jpg", "1.tar/0.jpg"])] == [True] * 2


@pytest.mark.parametrize("form", ["zip", "tar", "gztar"])
def test_archives_pack_like_their_folders(tmp_path, form):
    jobs.pack(tmp_path / "pictures", tmp_path / "loose", **write_scenes(tmp_path, 4))
    images, masks = (shutil.make_archive(tmp_path / name, form, tmp_path, name) for name in ("pictures", "truth"))
    jobs.pack(images, tmp_path / "set", masks=masks)
    assert stored(tmp_path / "set", "image") == snapshot(tmp_path / "pictures")
    assert stored(tmp_path / "set", "mask") == stored(tmp_path / "loose", "mask")


def test_member_names_and_links_cannot_reach_outside(tmp_path):
    image = encoded(scene(0)[0])
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("../out.png", image)
    for source in (tmp_path / "a.zip", write_tar(tmp_path / "a.tar", {"x/../../out.png": image})):
        with pytest.raises(UserError, match="outside the folder"):
            jobs.pack(source, tmp_path / "set")

    with tarfile.open(write_tar(tmp_path / "b.tar", {"/rooted.png": image}), "a") as tar:
        link = tarfile.TarInfo("link.png")
        link.type, link.linkname = tarfile.SYMTYPE, str(put(tmp_path / "private.png", image))
        tar.addfile(link)
    jobs.pack(tmp_path / "b.tar", tmp_path / "set")
    assert list(stored(tmp_path / "set", "image")) == ["rooted.png"]


@pytest.mark.parametrize("kind", [tarfile.REGTYPE, tarfile.XHDTYPE])
def test_huge_members_are_refused_from_their_headers(tmp_path, kind):
    info = tarfile.TarInfo("huge.jpg")
    info.size, info.type = 5 << 30, kind
    put(tmp_path / "a.tar", info.tobuf(tarfile.USTAR_FORMAT) + bytes(io.DEFAULT_BUFFER_SIZE))
    with pytest.raises(UserError, match=r"over 2,000,000,000 bytes|declares 5,368,709,120 bytes"):
        jobs.pack(tmp_path / "a.tar", tmp_path / "set")
