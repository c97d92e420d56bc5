import pytest
from builders import put, stored, write_scenes
from hypothesis import given
from hypothesis import strategies as st
from labelmill import jobs
from labelmill.jobs import UserError
from labelmill.storage.sources.lists import parse_classes, parse_split
from labelmill.storage.sources.tree import safe_name

word = st.from_regex(r"[a-zA-Zé0-9][a-zA-Zé0-9_()-]{0,5}([ .][xyz0-9]{1,4}){0,2}", fullmatch=True)
path = st.builds(
    lambda parts, suffix: "/".join(parts) + suffix,
    st.lists(word, min_size=1, max_size=3),
    st.sampled_from([".jpg", ".PNG", ".jpeg", ".tiff"]),
)
newline = st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \t\r\n"])


@given(
    st.lists(st.tuples(path, path), min_size=1),
    st.sampled_from([" ", "\t", ",", " ; ", "   "]),
    newline,
    st.sampled_from("/\\"),
    st.sampled_from(["", '"']),
)
def test_split_lists_as_people_type_them(pairs, gap, end, slash, quote):
    text = end.join(gap.join(quote + name.replace("/", slash) + quote for name in pair) for pair in pairs)
    assert [(line.image, line.mask) for line in parse_split(text, "list")] == pairs


@given(
    st.lists(st.from_regex(r"[x-zé]{1,6}( [x-z]{1,4})?", fullmatch=True), min_size=2, max_size=20, unique=True),
    st.sampled_from(
        [
            "{name}",
            "{n} {name}",
            "{n}: {name}",
            "{name}\t{n} 5 7",
            "{n},{name},{n},5,7",
            "{name} #{n:02x}0507",
            "{n} 5 7\t{name}",
            "{name}:{n},5,7::",
        ]
    ),
    newline,
)
def test_class_lists_as_people_type_them(names, form, end):
    parsed = parse_classes(end.join(form.format(n=n, name=name) for n, name in enumerate(names)), "classes")
    assert parsed.names == names
    assert parsed.colours == ({n << 16 | 0x0507: n for n in range(len(names))} if "7" in form else {})
    assert all(value == number for value, number in parsed.values.items())


@given(st.text(st.sampled_from('a.jpg/\\ ,\t\n#0:"\0'), max_size=40))
def test_any_text_parses_or_is_refused_and_never_leaves_the_folder(text):
    for parse in (parse_split, parse_classes):
        try:
            parsed = parse(text, "file")
        except UserError:
            continue
        for name in [name for line in parsed for name in line[1:] if name] if parse is parse_split else ():
            assert not name.startswith("/")
            assert ".." not in name.split("/")


@pytest.mark.parametrize("name", ["../a.jpg", "a/../../b.jpg", "/etc/a.jpg", "..\\a.jpg", "C:\\a.jpg", "s3://b/a.jpg"])
def test_names_that_leave_the_folder(name):
    with pytest.raises(UserError, match="outside the folder"):
        safe_name(name, "list")


def test_a_list_from_windows_packs_like_a_clean_one(tmp_path):
    write_scenes(tmp_path, 3)
    clean = put(tmp_path / "clean.txt", "pictures/000.jpg truth/000.png\npictures/002.jpg truth/002.png")
    typed = put(
        tmp_path / "typed.txt",
        "\ufeffimage\tmask\r\n.\\Pictures\\000.JPG\ttruth\\000.png\r\n\r\npictures\\002.jpg\ttruth\\002.png\r\n",
    )
    ids = put(tmp_path / "ids.txt", "000\n002\n")
    jobs.pack(tmp_path, tmp_path / "clean", list=clean)
    jobs.pack(tmp_path, tmp_path / "typed", list=typed)
    jobs.pack(tmp_path / "pictures", tmp_path / "ids", list=ids, masks=tmp_path / "truth")
    assert stored(tmp_path / "typed", "mask") == stored(tmp_path / "clean", "mask")
    assert list(stored(tmp_path / "ids", "mask").values()) == list(stored(tmp_path / "clean", "mask").values())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("pictures/000.jpg truth/000.png\npictures/009.jpg truth/009.png", "line 2: there is no 'pictures/009.jpg'"),
        ("pictures/000.jpg truth/009.png", "line 1: there is no 'truth/009.png'"),
        ("pictures/000.jpg truth/000.png\npictures/001.jpg", "1 of 2 images have no mask"),
        ("pictures/000.jpg truth/000.png\npictures/000.jpg truth/001.png", "again with another mask"),
        ("000", "could be"),
        ("\n\n", "is empty"),
        ("pictures/000.jpg".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_lists(tmp_path, content, message):
    write_scenes(tmp_path, 2)
    with pytest.raises(UserError, match=message):
        jobs.pack(tmp_path, tmp_path / "set", list=put(tmp_path / "list.txt", content))


def test_the_masks_of_unlabelled_lines_are_never_opened(tmp_path):
    write_scenes(tmp_path, 1)
    listed = put(tmp_path / "list.txt", "pictures/000.jpg gone/000.png")
    assert not jobs.pack(tmp_path, tmp_path / "set", list=listed, unlabeled=True)["labeled"]
