reuse: {states: 100}
