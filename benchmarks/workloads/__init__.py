"""The workloads, a module for each group. Each is a function from a Setting to a Case."""
