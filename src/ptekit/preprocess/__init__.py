"""A model's own preprocessing, as data that can travel inside a .pte."""

from typing import Annotated

from pydantic import Field

from ptekit.preprocess.image import ImageRecipe
from ptekit.preprocess.processor import ProcessorRecipe
from ptekit.preprocess.recipe import Recipe
from ptekit.preprocess.text import TextRecipe

__all__ = ["ImageRecipe", "Preprocess", "ProcessorRecipe", "Recipe", "TextRecipe"]

Preprocess = Annotated[ImageRecipe | TextRecipe | ProcessorRecipe, Field(discriminator="kind")]
