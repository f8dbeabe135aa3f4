"""`shuffle` and `merge` as expressions of Dask's optimiser. Start reading at ``shuffle.py``.

Both expressions keep three rules, on which everything that Dask does next depends:

- Neither is `Blockwise`. Dask looks through such an expression to see whether two columns are
  aligned, would find a merge's two inputs, and would shuffle each column by its index.
- Which columns are used never changes a row's partition, position or label. Dask pairs columns by
  position, even when it has computed them from copies of the expression with other columns.
- Neither tells Dask that its rows are partitioned by Dask's hash, or Dask would skip a shuffle that
  one of its joins needs.

Dask has no public way to add an expression. ``dask_internals.py`` holds the private names in use.
"""
