"""Machine code for the CPU: the loop IR as explicit vector LLVM IR, compiled in process. See docs/cpu.md."""
