"""Lets one module of Megatron see a changed `torch`, while all others see the real one."""

from typing import Any


class Overlay:
    """Stands in for a module. It has the module's attributes, except for those given."""

    def __init__(self, module: object, **changed: object) -> None:
        self._module = module
        vars(self).update(changed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
