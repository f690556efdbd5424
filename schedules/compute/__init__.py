"""An array that is given by a formula for its elements: a contraction, another reduction, or a map."""
