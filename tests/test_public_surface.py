"""Programs rely on names, signatures, flags, routes and proto fields, so these can only grow."""

from tests import public_surface


def test_nothing_public_has_gone_or_changed():
    assert sorted(public_surface.recorded() - public_surface.current()) == []


def test_nothing_has_become_public_by_accident():
    new = sorted(public_surface.current() - public_surface.recorded())
    assert new == [], "to promise these for ever, run `python -m tests.public_surface`"
