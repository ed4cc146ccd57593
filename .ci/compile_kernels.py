"""Fill the disk cache with every kernel of the project. It needs none of the optional dependencies."""

import importlib
import pkgutil

from coalition_gym.numerics.compiled import Kernel


def list_kernels(package_name: str) -> list[Kernel]:
    """Return the kernels in the modules of `package_name`. It resolves none of their lazy imports."""
    modules = pkgutil.walk_packages(importlib.import_module(package_name).__path__, f"{package_name}.")
    names = [name for _, name, _ in modules if "sb3" not in name and not name.endswith("__main__")]
    namespaces = [vars(importlib.import_module(name)) for name in names]
    return [value for namespace in namespaces for value in namespace.values() if type(value) is Kernel]


if __name__ == "__main__":
    for kernel in list_kernels("coalition_gym") + list_kernels("coalition_agents"):
        _ = kernel.call
