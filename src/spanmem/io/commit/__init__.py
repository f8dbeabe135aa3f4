"""Makes an output folder appear whole or not at all. docs/formats.md describes the steps.

Ranks write their files into a staging folder, and one rank then publishes it. Start with
`committer`, which coordinates the ranks.

- `staging` is the interface that writers see.
- `disk` publishes by renaming the staging folder, and `object_store` by writing the manifest.
- `overwrite` decides which existing folders may be replaced.
- `permissions` keeps the new output as private as the old one.
"""
