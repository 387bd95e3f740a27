"""Modules that are compiled by several threads at once."""

import pytest

from framejit.compiler.cpu import engine
from framejit.compiler.cpu.target import current_target

SOURCES = [f"define i64 @kernel(i64 %x) {{\n  %y = sdiv i64 %x, {n}\n  ret i64 %y\n}}" for n in range(2, 40)]


@pytest.mark.parametrize("threads", [1, 2, 64])
def test_each_gives_the_code_that_it_gives_alone(threads):
    machine = current_target().machine
    expected = [engine.compile_object(source, machine) for source in SOURCES]
    assert engine.compile_objects(SOURCES, machine, threads) == expected
    assert len(set(expected)) == len(SOURCES)


def test_a_faulty_module_is_an_error():
    with pytest.raises(RuntimeError, match="parsing error"):
        engine.compile_objects([*SOURCES, "define nothing"], current_target().machine, 2)
