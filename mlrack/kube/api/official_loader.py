"""Import the official client's kubeconfig loader, without the parts that mlrack does not use.

Those parts and their libraries are three quarters of the time that the client's import takes. A
site's own task may use them, so each is still imported on first use.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

__all__ = ["ConfigNode", "FileOrData", "KubeConfigLoader", "KubeConfigMerger"]

#: Each module that the client imports and mlrack does not need, with the names that the client
#: takes from it at once. The client only ever calls those.
DEFERRED_MODULES = {
    "kubernetes.dynamic": (),
    "kubernetes.informer": (),
    "kubernetes.leaderelection": (),
    "kubernetes.stream": (),
    "kubernetes.watch": (),
    "oauthlib.oauth2": (),
    "requests_oauthlib": ("OAuth2Session",),
}


class _DeferredModule(ModuleType):
    """A stand-in for a module, which imports the real one when one of its members is used."""

    def __init__(self, name: str, callables: tuple[str, ...]) -> None:
        super().__init__(name)
        vars(self).update({member: partial(self._call, member) for member in callables})

    def __getattr__(self, member: str) -> Any:
        if member.startswith("__"):  # The import system probes for these.
            raise AttributeError(member)
        return getattr(import_module(self.__name__), member)

    def _call(self, member: str, /, *arguments: Any, **options: Any) -> Any:
        return self.__getattr__(member)(*arguments, **options)


@contextmanager
def _deferring_unused_modules() -> Iterator[None]:
    """Give the imports inside the block a stand-in for each of `DEFERRED_MODULES`."""
    missing = DEFERRED_MODULES.keys() - sys.modules.keys()
    sys.modules.update({name: _DeferredModule(name, DEFERRED_MODULES[name]) for name in missing})
    try:
        yield
    finally:
        for name in missing:
            del sys.modules[name]


with _deferring_unused_modules():
    from kubernetes.config.kube_config import (
        ConfigNode,
        FileOrData,
        KubeConfigLoader,
        KubeConfigMerger,
    )
