"""Fails unless the installed Noria computes with its C kernels, and prints which.

The extension is optional, so a failed compile would otherwise give a wheel that is merely slow.
"""

import sys

from noria.kernels.choice import choose_kernels

if __name__ == "__main__":
    name = choose_kernels().name  # it has compared them with PyTorch
    print(name)
    sys.exit("The C kernels are not in use." if name == "torch" else 0)
