# Ranks that reuse a stored block wherever a prompt has it.
reuse: {blend_blocks: 1000}
