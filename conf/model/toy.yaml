kind: toy
