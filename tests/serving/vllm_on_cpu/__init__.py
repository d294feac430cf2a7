"""A vLLM platform that runs the Python of its CUDA wheel on CPU tensors.

torch stands in for the compiled operators. The managers that make DeepEP's buffers, and the classes
that call them, are vLLM's own.
"""


def platform():
    return "vllm_on_cpu.host.Platform"
