"""What a rank can reuse besides a plain prefix: states, slower tiers, layers and moved chunks. No I/O and no clock."""
