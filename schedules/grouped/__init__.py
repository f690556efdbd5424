"""Products whose rows lie in groups, each with a matrix of its own, as those of experts do."""
