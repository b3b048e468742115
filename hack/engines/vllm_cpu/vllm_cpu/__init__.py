"""A plugin that runs vLLM's own CUDA wheel on a CPU, for tests. No installed file is edited."""


def platform() -> str:
    return "vllm_cpu.platform_class.TorchCpuPlatform"


def register() -> None:
    from vllm_cpu import devices, kernels

    kernels.install()
    devices.install()
