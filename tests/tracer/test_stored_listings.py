"""Decoded bytecode comes back from the disk cache as it was, with the constants of the code at hand."""

import argparse
import contextlib
import dataclasses
import inspect
from unittest import mock

import pytest

from framejit.tracer import decoder


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FRAMEJIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(decoder, "_WORTH_STORING", 0)


def nested_code(code):
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from nested_code(constant)


@pytest.mark.parametrize("module", [argparse, contextlib, dataclasses])
def test_real_code_comes_back_without_decoding(module):
    codes = list(nested_code(compile(inspect.getsource(module), "module.py", "exec")))
    decoded = [decoder._decode(code)[0] for code in codes]
    assert [decoder.Listing(code).instructions for code in codes] == decoded
    with mock.patch.object(decoder, "_decode", side_effect=AssertionError):
        assert repr([decoder.Listing(code).instructions for code in codes]) == repr(decoded)


@pytest.mark.parametrize(
    "constants", [("2", "3"), ("2.5", "3.5"), ("'x'", "'y'"), ("2", "2.0"), ("(1, 2)", "(1, 3)"), ("False", "0.125")]
)
def test_code_that_differs_only_in_a_constant_keeps_its_own(constants):
    for constant in constants:
        code = eval(f"lambda x: (f'{{x.x}}', {constant})").__code__
        assert repr(decoder.Listing(code).instructions) == repr(decoder._decode(code)[0])
