"""Files of format 1 name the features extractor by this path."""

from sb3_stateful.networks.features import DictExtractor

__all__ = ["DictExtractor"]
