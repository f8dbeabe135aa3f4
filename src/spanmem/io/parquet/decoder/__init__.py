"""Decodes Parquet's pages with our own kernels, straight into a record batch.

All pages of a batch go through each step together, as rows of a table. Only kernels/ differs
between the devices.

1. loading.py reads the column chunks into the compute tier.
2. page_listing.py lists their pages with the kernel `list_pages`. page_index.py checks those.
3. measuring.py has the pages decompressed. `measure_pages` then counts their rows and nulls.
4. dictionaries.py chooses the text columns that stay coded.
5. output.py allocates the batch. `decode_pages` and `copy_text` fill it.

Start with page_decoder.py, which runs these steps. row_ranges.py divides what is too large for one
batch, and leaves.py says which columns the kernels take.
"""
