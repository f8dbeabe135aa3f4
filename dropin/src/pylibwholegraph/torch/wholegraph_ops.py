from spanmem.compat.wholegraph.wholegraph_ops import (
    generate_exponential_distribution_negative_float_cpu,
    generate_random_positive_int_cpu,
    unweighted_sample_without_replacement,
    weighted_sample_without_replacement,
)

__all__ = [
    "generate_exponential_distribution_negative_float_cpu",
    "generate_random_positive_int_cpu",
    "unweighted_sample_without_replacement",
    "weighted_sample_without_replacement",
]
