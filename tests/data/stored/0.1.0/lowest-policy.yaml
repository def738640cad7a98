order: prefix
costs: {uncached_tokens: {weight: 1}}
picker: {lowest: {ties: [active_tokens, rotation]}}
