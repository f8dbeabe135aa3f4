"""Decodes Parquet's pages with our own kernels, straight into a record batch.

All pages of a batch go through each step together, as rows of a table that the kernels fill in.
The host sees totals for column chunks and for leaves. Only kernels/ differs between the devices.

1. loading.py reads the column chunks into the compute tier.
2. page_listing.py has `list_pages` list and check their pages. page_ranges.py holds what it finds.
3. measuring.py runs `describe_pages`, which makes the table, and then decompresses the pages.
   `measure_pages` counts their rows and nulls, and `sum_pages` adds those up.
4. dictionaries.py chooses the text columns that stay coded.
5. output.py allocates the batch. `decode_pages` and `copy_text` fill it.

Start with page_decoder.py and paged_file.py, which run these steps. costs.py says what fits one
batch, and row_ranges.py divides what does not. leaves.py says which columns the kernels take.
"""
