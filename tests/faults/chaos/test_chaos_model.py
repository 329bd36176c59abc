"""The fault test's judge allows what a failed call may leave, and nothing else."""

from errno import EEXIST, ENOENT

import pytest

from chaos_model import Content, Names, Wrong


def allowed(content, *candidates):
    def passes(data):
        try:
            content.check_read(0, 100, data)
        except Wrong:
            return False
        return True

    return list(filter(passes, candidates))


@pytest.fixture
def content():
    content = Content()
    content.write(0, b"abcd", True)
    return content


@pytest.fixture
def names():
    names = Names(["d/a", "d/b", "e/c"])
    names.change("make", "d/a", None, 0)
    names.check_lookup("d/a", 7, 1)
    return names


def test_a_write_that_returned_must_be_there(content):
    assert allowed(content, b"", b"abc", b"ab\0\0", b"abcd\0", b"abcd") == [b"abcd"]


def test_a_failed_write_may_be_there_in_part_but_not_as_zeros(content):
    content.write(2, b"WXYZ", False)
    right = [b"abcd", b"abWd", b"abWXY", b"abWXYZ"]
    assert allowed(content, *right, b"abc", b"abcd\0\0", b"ab\0\0YZ", b"abWXYZ\0") == right


def test_a_failed_write_may_not_land_on_a_later_one(content):
    content.write(0, b"WX", False)
    content.write(1, b"12", True)
    assert allowed(content, b"a12d", b"W12d", b"WX2d") == [b"a12d", b"W12d"]


def test_a_failed_truncation_is_whole_or_absent(content):
    content.truncate(1, False)
    content.write(None, b"e", True)
    assert allowed(content, b"ae", b"abcde", b"a\0\0\0e", b"abe", b"a") == [b"ae", b"abcde"]
    with pytest.raises(Wrong):
        content.check_size(3)


@pytest.mark.parametrize("in_d, in_e, right", [("a", "", True), ("", "c", True), ("a", "c", True), ("", "", False)])
def test_a_failed_rename_may_land_at_any_moment_but_loses_nothing(names, in_d, in_e, right):
    names.change("rename", "d/a", "e/c", None)
    names.check_listing("d", in_d)
    if right:
        names.check_listing("e", in_e)
    else:
        with pytest.raises(Wrong):
            names.check_listing("e", in_e)


def test_what_has_been_seen_to_land_stays(names):
    names.change("link", "d/a", "d/b", None)
    names.check_lookup("d/b", 7, 2)
    with pytest.raises(Wrong):
        names.check_lookup("d/a", 7, 1)


def test_a_failed_removal_may_not_take_a_later_file(names):
    names.change("remove", "d/a", None, None)
    names.change("remove", "d/a", None, 0)
    names.change("make", "d/a", None, 0)
    for inode in (None, 7):
        with pytest.raises(Wrong):
            names.check_lookup("d/a", inode)
    names.check_lookup("d/a", 8)


@pytest.mark.parametrize("change", [("remove", "d/a", None, ENOENT), ("make", "d/b", None, EEXIST),
                                    ("make", "d/a", None, 0), ("rename", "d/b", "e/c", 0)])
def test_an_answer_must_fit_the_names(names, change):
    with pytest.raises(Wrong):
        names.change(*change)
