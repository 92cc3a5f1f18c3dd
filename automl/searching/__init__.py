"""The stages of a search. They hand work to a pool, and do not know where it runs."""
