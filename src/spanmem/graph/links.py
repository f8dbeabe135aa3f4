"""Sampling around links, with negative ones."""


class LinkSampling:
    pass
