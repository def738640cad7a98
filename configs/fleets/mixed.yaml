# Independent ranks, of which every fourth is three times slower.
speeds: [1, 1, 1, 0.33]
