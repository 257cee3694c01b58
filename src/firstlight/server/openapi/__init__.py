"""The OpenAPI document, and the shapes of the replies in it."""
