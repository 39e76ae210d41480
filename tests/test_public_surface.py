"""Programs rely on names, signatures, flags, routes, metrics and proto fields, so these can only grow."""

from tests import public_surface
from tests.support import run_script


def test_nothing_public_has_gone_or_changed():
    assert sorted(public_surface.recorded() - public_surface.current()) == []


def test_nothing_has_become_public_by_accident():
    new = sorted(public_surface.current() - public_surface.recorded())
    assert new == [], "to promise these for ever, run `python -m tests.public_surface`"


def test_the_help_and_the_client_import_no_jax():
    script = "import sys, moemesh.cli; moemesh.cli.build_parser(); moemesh.Client; print(int('jax' in sys.modules))"
    assert run_script(script) == 0
