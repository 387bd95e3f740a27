"""Runs CPython's own tests with each test method jitted: `python -m conformance.cpython_tests`.

A test that passes plainly must pass jitted, but for those listed below. It "traces whole" if it has no graph break.
Each module gets a process, since the tests change interpreter state.
"""

import argparse
import builtins
import contextlib
import fnmatch
import gc
import importlib
import io
import multiprocessing
import os
import signal
import sys
import unittest
import warnings
from collections import Counter

import framejit

MODULES = """
    augassign baseexception binop bool builtin class compare contains contextlib dataclasses decorators defaultdict
    deque descr dict dictcomps dictviews enum enumerate exception_variations exceptions fstring functools generators
    genexps grammar index isinstance iter itertools keywordonlyarg list listcomps math named_expressions operator
    ordered_dict patma positional_only_arg property raise range richcmp scope set setcomps slice sort subclassinit super
    tuple unary with yield_from collections funcattrs
""".split()  # noqa: SIM905
TARGET_SHARE = 0.75
TIME_LIMIT_S = 20
DIED = "the process died"

# Tests of the interpreter's own workings, which a JIT cannot keep, and what each is about. They may fail, not crash.
EXEMPT = {
    "contextlib.Test*ExitStack.test_exit_exception_traceback": "frames",
    "exceptions.ExceptionTests.testSettingException": "frames",
    "exceptions.PEP626Tests.*": "frames",
    "raise.TestTracebackType.test_attrs": "frames",
    "exceptions.ExceptionTests.test_recursion_*": "recursion depth",
    "*tuple_reuse": "reference counts",
    "descr.ClassPropertiesAndMethods.test_slots": "reference counts",
    "descr.ClassPropertiesAndMethods.test_vicious_descriptor_nonsense": "reference counts",
    "descr.MiscTests.test_type_lookup_mro_reference": "reference counts",
    "dict.DictTest.test_oob_indexing_dictiter_iternextitem": "reference counts",
    "exceptions.ExceptionTests.testExceptionCleanupState": "reference counts",
    "iter.TestCase.test_ref_counting_behavior": "reference counts",
    "ordered_dict.*.test_highly_nested_subclass": "reference counts",
    "raise.TestContext.test_3611": "reference counts",
}


def methods_of(suite):
    for item in suite:
        if isinstance(item, unittest.TestSuite):
            yield from methods_of(item)
        elif type(item).__module__ != "doctest":
            yield item


def problem_with(test):
    """What went wrong, '' if nothing did, or None if it was skipped."""
    result = unittest.TestResult()
    signal.setitimer(signal.ITIMER_PROF, TIME_LIMIT_S)
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        unittest.TestSuite([test]).run(result)
    signal.setitimer(signal.ITIMER_PROF, 0)
    problems = [text.strip().splitlines()[-1] for _, text in result.errors + result.failures]
    return None if result.skipped or result.expectedFailures else "".join(problems[:1])


def time_out(*_):
    raise TimeoutError(f"no result in {TIME_LIMIT_S} s")


def run_module(name, every, word, done, connection):
    signal.signal(signal.SIGPROF, time_out)
    warnings.simplefilter("ignore", framejit.FramejitWarning)
    importlib.import_module("test.support").use_resources = []
    original_builtins = dict(vars(builtins))
    module = importlib.import_module(f"test.test_{name}")
    for test in list(methods_of(unittest.defaultTestLoader.loadTestsFromModule(module)))[::every]:
        method = test._testMethodName
        label = f"{name}.{type(test).__name__}.{method}"
        if word not in label or label in done or problem_with(test) != "":
            continue
        connection.send((label, None, None))
        twin = type(test)(method)
        jitted = framejit.jit(getattr(twin, method), backend="eager")
        setattr(twin, method, jitted)
        problem = problem_with(twin)
        vars(builtins).update(original_builtins)
        connection.send((label, problem or "", [cause.reason for cause in framejit.report(jitted).breaks]))
        framejit.reset()


def results_of(name, every, word):
    """If a test kills its process, another takes over."""
    context, results, is_running = multiprocessing.get_context("fork"), {}, True
    while is_running:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=run_module, args=(name, every, word, set(results), sender))
        child.start()
        sender.close()
        is_running = False
        with contextlib.suppress(EOFError):
            while True:
                label, problem, causes = receiver.recv()
                is_running = problem is None
                results[label] = (DIED, []) if is_running else (problem, causes)
        child.join()
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", default=MODULES)
    parser.add_argument("--every", type=int, default=1, help="run only every Nth test")
    parser.add_argument("-k", default="", help="only tests whose name contains this")
    parser.add_argument("--causes", type=int, default=10, help="how many of the commonest first breaks to list")
    parser.add_argument("--verbose", action="store_true", help="print each test's first break")
    options = parser.parse_args()
    os.environ["FRAMEJIT_STRICT"] = "1"
    framejit.jit(abs)  # imports the package once, before forking
    gc.freeze()  # many tests collect, which would walk all of torch each time
    total = whole = failed = exempt = 0
    first_causes = Counter()
    for name in options.modules:
        results = results_of(name, options.every, options.k)
        print(f"{name}: {sum(result == ('', []) for result in results.values())} of {len(results)} trace whole")
        for label, (problem, causes) in results.items():
            total, whole = total + 1, whole + (not problem and not causes)
            first_causes.update(causes[:1])
            if options.verbose and causes:
                print(f"{label}: {causes[0][:100]}")
            if problem not in ("", DIED) and any(fnmatch.fnmatch(label, pattern) for pattern in EXEMPT):
                exempt += 1
            elif problem:
                failed += 1
                print(f"FAIL {label}: {problem[:200]}", flush=True)
    for cause, count in first_causes.most_common(options.causes):
        print(f"{count:5} {cause[:150]}")
    print(f"CPython tests: {total} pass plainly, {whole} ({whole / total:.1%}) trace whole", end=", ")
    print(f"{failed} fail jitted, {exempt} more fail that are exempt")
    return int(failed > 0 or whole < TARGET_SHARE * total)


if __name__ == "__main__":
    sys.exit(main())
