"""HTTP interfaces: read routes for an existing app, a complete server, A2A and the viewer."""

from foveate.core.optional_imports import require_extra

with require_extra("serve", "Serving over HTTP"):
    from foveate.serve.app import make_app
    from foveate.serve.chat_routes import make_chat_router
    from foveate.serve.read_routes import make_read_router

__all__ = ["make_app", "make_chat_router", "make_read_router"]
