"""The compiled modules: `processor`, and the kernels once for each instruction set."""
