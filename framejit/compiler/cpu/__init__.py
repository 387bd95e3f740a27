"""Machine code for the CPU: the loop IR as explicit vector LLVM IR, compiled in process. See docs/cpu.md."""

from framejit.compiler.cpu import templates
from framejit.compiler.target import Target

TARGET = Target(templates.LOWERINGS, templates.PASSES)
