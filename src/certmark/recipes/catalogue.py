"""Every recipe, by name."""

from certmark.recipes import nbcd, watermark

RECIPES = {recipe.name: recipe for recipe in (*watermark.RECIPES, *nbcd.RECIPES)}
