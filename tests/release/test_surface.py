"""Nothing that a release made public goes away or changes its meaning."""

import json

import pytest

from tests.release import jobs, surface


@pytest.mark.ranks(2)
def test_the_public_surface_of_every_release_is_kept(tmp_path):
    today = surface.describe(tmp_path, inherited=True)
    assert jobs.RELEASES
    for release in jobs.RELEASES:
        found = list(surface.breaks(json.loads((release / "surface.json").read_text()), today))
        assert not found, "\n".join([f"Since {release.name}:", *found])


@pytest.mark.parametrize(
    ("function", "is_kept"),
    [
        (lambda a, b=1, *, c=2, **rest: 0, True),
        (lambda a=0, b=1, d=3, c=2, *, e=4, **others: 0, True),
        (lambda a, *, c=2, **rest: 0, False),
        (lambda x, b=1, *, c=2, **rest: 0, False),
        (lambda a, d=3, b=1, *, c=2, **rest: 0, False),
        (lambda a, b=5, *, c=2, **rest: 0, False),
        (lambda a, b, *, c=2, **rest: 0, False),
        (lambda a, *, b=1, c=2, **rest: 0, False),
        (lambda a, /, b=1, *, c=2, **rest: 0, False),
        (lambda a, b=1, *, c=2, d, **rest: 0, False),
        (lambda a, b=1, *, c=2: 0, False),
    ],
)
def test_a_signature_may_only_grow(function, is_kept):
    old = {"f": {"signature": surface.signature(lambda a, b=1, *, c=2, **rest: 0)}}
    new = {"f": {"signature": surface.signature(function)}}
    assert (not list(surface.breaks(old, new))) == is_kept


def test_a_lost_name_and_a_changed_default_are_breaks_and_an_addition_is_none():
    old, new = {"ring": {"streams": 2, "overlap": True}}, {"ring": {"streams": 3, "extra": 0}}
    expected = ["/ring/streams was 2, and is 3", "/ring/overlap is gone"]
    assert list(surface.breaks(old, new)) == expected
