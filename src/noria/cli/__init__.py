"""The command line. Its modules import torch only once a command runs."""
