"""Imported the first time Dynamo traces a public function: `allow_in_graph` loads all of Dynamo."""

from .leaf import register_with_dynamo

LEAVES = register_with_dynamo()
