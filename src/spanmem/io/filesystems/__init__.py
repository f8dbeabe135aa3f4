"""Reaches files on local disks and in object stores. Nothing here knows a file format.

Start with `paths`, which turns a user's path or URI into a `StoragePath`.

- `range_fetcher` reads parts of a remote file in a few large requests.
- `object_stores` writes and deletes objects.
- `s3`, `s3_upload` and `s3_options` add retries, conditional puts and bounded uploads for S3.
"""
