"""The ASGI application: routes, request bodies, problem documents and the page."""
