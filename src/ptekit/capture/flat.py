"""A model as a function from tensors to tensors."""

from __future__ import annotations

from torch import Tensor, nn

from ptekit.models.model import Model
from ptekit.signature import Layout
from ptekit.tensors import Tensors, tensors_in, with_tensors


class FlatModule(nn.Module):
    """Takes the tensor leaves of the model's arguments, and returns those of its result."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.wrapped = model.module
        layouts: list[Layout] = []

        # A closure, because torch.export takes tensors in attributes for constants and undoes writes to attributes.
        def call(tensors: Tensors) -> Tensors:
            args, kwargs = with_tensors((model.args, model.kwargs), tensors)
            result = model.module(*args, **kwargs)
            layouts[:] = [Layout.of(result)]
            return tensors_in(result)

        self._call, self._layout = call, lambda: layouts[0]

    @property
    def layout(self) -> Layout:
        """The nesting of the latest result."""
        return self._layout()

    def forward(self, *tensors: Tensor) -> Tensors:
        return self._call(tensors)
