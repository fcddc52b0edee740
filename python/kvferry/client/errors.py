"""The client's one exception."""


class Error(Exception):
    """The caller's own mistake, or a sidecar that cannot be attached to or asked.

    Whatever a ticket, a peer or a dead sidecar does to a load is an outcome instead.
    """
