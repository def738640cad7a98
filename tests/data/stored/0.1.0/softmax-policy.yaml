order: work
costs: {uncached_tokens: {weight: 1}}
picker: {softmax: {temperature: 0.5}}
