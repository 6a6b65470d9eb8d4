"""Export every model of ExecuTorch's own operator suite that runs in eager, and count the right files."""

import copy
import importlib
import inspect
import pkgutil
from contextlib import suppress
from types import SimpleNamespace
from unittest import SkipTest

import torch
from executorch.backends.test.suite import operators
from flows import main


def models_of(test):
    found = []
    runner = SimpleNamespace(
        _flow=SimpleNamespace(quantize=False),
        lower_and_run_model=lambda model, args, **_: found.append((model.eval(), args)),
    )
    torch.manual_seed(0)
    with suppress(SkipTest):
        test(runner, *[torch.float32] * (len(inspect.signature(test).parameters) - 1))
    return found


def models():
    for file in pkgutil.iter_modules(operators.__path__):
        tests = vars(importlib.import_module(f"{operators.__name__}.{file.name}"))
        for name, test in tests.items():
            for index, (module, args) in enumerate(models_of(test) if name.startswith("test_") else ()):
                try:
                    copy.deepcopy(module)(*copy.deepcopy(args))
                except Exception:
                    continue
                yield f"{name}[{index}]", lambda own=(module, tuple(args)): own


if __name__ == "__main__":
    main(__doc__, models)
