# A small GPU cache, and more prefixes kept for the first half of the layers.
cache_blocks: 100
reuse: {layer_blocks: 400, layer_share: 0.5}
