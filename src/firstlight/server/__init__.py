"""The HTTP server. A request passes middleware, routes, its protocol's module, then `reply` and `running`."""
