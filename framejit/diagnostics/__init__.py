"""What the JIT did and whether to trust it: reports, timing, verification and scripts that reproduce a fault."""
