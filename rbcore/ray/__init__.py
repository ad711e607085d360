"""Replay servers that Ray places and watches. Ray itself is loaded only once it is used."""

from rbcore.ray._shards import Shards

__all__ = ["Shards"]
