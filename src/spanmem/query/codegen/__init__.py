"""Generates one CUDA kernel for a pipeline's filters, projections, join probes and aggregate.

Start with pipeline.py, which says what a pipeline is. builder.py collects a kernel's text and
parameters, and expressions.py writes the code of an expression.
"""
