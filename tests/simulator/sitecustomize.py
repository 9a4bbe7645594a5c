"""With this folder on PYTHONPATH, every Python process has the simulated CUDA device."""

import simulated_cuda

simulated_cuda.install()
