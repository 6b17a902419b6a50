"""TFLite models, read by LiteRT's schema."""
