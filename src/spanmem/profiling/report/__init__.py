"""Turns a trace into one HTML page that needs no script, network or other file.

Start with `page`. `analysis` sums the trace's totals, and `bottleneck` draws the conclusion from
them. `timing`, `memory` and `traffic` render the sections, with `markup` and `formatting`.
"""
