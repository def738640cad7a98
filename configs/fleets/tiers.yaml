# A small GPU cache, with tiers below it in CPU memory and on disk.
cache_blocks: 100
reuse: {cpu_blocks: 200, disk_blocks: 400}
