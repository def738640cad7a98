# A hybrid model: a rank resumes only at a saved state, and has room for few.
reuse: {states: 24}
