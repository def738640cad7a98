# Each available rank in turn.
picker:
  lowest: {ties: [rotation]}
