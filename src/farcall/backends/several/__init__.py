"""Several engines as one back end, built on what any adapter offers."""
