"""The GPU backend, for NVIDIA's GPUs and, through ROCm, AMD's.

`device`, `host_experts` and `tolerance` can be imported anywhere. The others import Triton.
"""
