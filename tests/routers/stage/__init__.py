"""The real programs of the routers suite, started by the commands in the manual."""
