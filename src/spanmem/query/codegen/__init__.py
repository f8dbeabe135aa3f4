"""Generates one CUDA kernel for a pipeline's filters, projections, join probes and aggregate.

Start with pipeline.py, which has the steps. row_code.py, steps.py and expressions.py write the code
for one row. select_rows.py and aggregate_rows.py end a pipeline, and run it through the header of
the same name in cuda/.
"""
