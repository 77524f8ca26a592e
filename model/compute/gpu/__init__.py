"""Running a network on an NVIDIA or AMD GPU. Only `card` calls CUDA itself."""
