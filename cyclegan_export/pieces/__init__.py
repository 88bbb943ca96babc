"""Exact translation of a picture that is too large to run whole.

Between two norms a generator is local: a pixel depends on its near neighbours alone. So `cut` divides the
graph at its norms into `stages`, and `sweep` runs one stage at a time over overlapping windows. The maps
wait in a `store`, and the statistics of the next norm are summed over all of the picture.
"""
