import subprocess
import sys

from framejit.torch_internals import tensor_layout


def test_layout_is_found_for_this_torch():
    assert tensor_layout.find_layout() is not None


def test_guards_give_the_same_answers_by_the_public_route():
    program = """
import sys, pytest
from framejit.torch_internals import tensor_layout
tensor_layout.find_layout = lambda: None
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "tests/guards/test_program.py"]))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
