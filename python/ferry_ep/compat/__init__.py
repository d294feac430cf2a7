"""DeepEP's interfaces, as adapters over Ferry's engine. ``dropin/`` gives them DeepEP's names."""
