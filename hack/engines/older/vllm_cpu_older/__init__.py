"""Fits the vllm_cpu plugin to older releases of vLLM. No installed file is edited."""


def platform() -> str:
    return "vllm_cpu_older.platform_class.OlderCpuPlatform"


def register() -> None:
    from vllm_cpu_older import kernels

    kernels.install()
