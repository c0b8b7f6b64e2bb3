"""Counts the device memory that a teacher adds to an update, besides its weights."""

from lineal.models.logits import MOST_LOGITS
from lineal.models.policy.footprints import empty_policy, longest_context
from lineal.recipes.rcopd import RCOPDRecipe

_LOSS_TENSORS = 4
"""The fp32 tensors, each as large as one piece of logits, that the loss holds beyond a cross-entropy's."""


def teaching_bytes(recipe: RCOPDRecipe) -> int:
    """The teacher's distributions at each token of a micro-batch, and the loss's work on one piece."""
    if not recipe.workload.reference:
        return 0
    vocabulary = int(empty_policy(recipe, adapted=False).get_output_embeddings().weight.shape[0])
    longest = longest_context(recipe)
    tokens = max(longest, min(recipe.update.micro_batch_tokens, recipe.workload.trained * longest))
    return 4 * (tokens * vocabulary + _LOSS_TENSORS * min(tokens * vocabulary, MOST_LOGITS))
