"""Compiles the native code for every CPU that a pod may have, whatever the CPU here.

The libraries use neither libc nor Python, so they load in any Linux image.
"""

import subprocess
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

PACKAGE = Path("weightsync/native")
TARGETS = {
    "x86_64": ("x86_64-linux-gnu", "x86_64"),
    "x86_64-avx2": ("x86_64-linux-gnu", "x86_64_v3"),
    "aarch64": ("aarch64-linux-gnu", "baseline"),
}
FLAGS = (
    "-O3 -s -Wall -Werror -Wno-psabi -shared -fPIC -nostdlib -ffreestanding -fno-stack-protector"
)


class BuildWithNative(build_py):
    def run(self) -> None:
        super().run()
        sources = sorted(Path("src", PACKAGE).glob("*.c"))
        folder = Path("src" if self.editable_mode else self.build_lib, PACKAGE)
        for name, (target, cpu) in TARGETS.items():
            compiler = [sys.executable, "-m", "ziglang", "cc", "-target", target, f"-mcpu={cpu}"]
            output = folder / f"{name}.so"
            subprocess.run([*compiler, *FLAGS.split(), "-o", output, *sources], check=True)


setup(cmdclass={"build_py": BuildWithNative})
